"""The gateway: the public APIs, admission, routing and failover. Internal to Paceline."""
