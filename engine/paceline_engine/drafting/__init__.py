"""Growing trees of draft tokens."""
