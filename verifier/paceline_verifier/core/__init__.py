"""The loop that schedules, runs and commits steps."""
