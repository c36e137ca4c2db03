"""The gateway: validation and routing. Internal to Paceline."""
