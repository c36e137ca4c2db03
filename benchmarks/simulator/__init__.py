"""Replays recorded answers against the real drafting code, with no model and a virtual clock."""
