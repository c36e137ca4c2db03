"""The engine's one kind of expected failure."""


class ModelError(Exception):
    """A model, pair or setting cannot be served. The message gives the cause and the remedy."""
