"""The `paceline` command. Its Python names are internal to Paceline."""
