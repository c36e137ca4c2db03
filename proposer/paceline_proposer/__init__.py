"""The proposer: hosts draft models and guesses ahead. Internal to Paceline."""
