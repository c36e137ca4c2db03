"""Model families, and the placeholders for their weights."""
