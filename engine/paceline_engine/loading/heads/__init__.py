"""Finds, checks and reads draft heads."""
