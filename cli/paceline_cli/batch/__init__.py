"""`paceline run-batch`."""
