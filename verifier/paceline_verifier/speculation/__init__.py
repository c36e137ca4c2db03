"""Which drafts to get, and how many of their tokens to verify."""
