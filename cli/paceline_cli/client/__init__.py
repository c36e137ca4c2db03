"""What the commands that call a gateway share."""
