"""From a request's constraints to a compiled grammar."""
