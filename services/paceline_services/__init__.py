"""What all three services share: serving, health, discovery, logs. Internal to Paceline."""
