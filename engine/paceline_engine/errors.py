"""The engine's expected failures."""


class ModelError(Exception):
    """A model, pair or setting cannot be served. The message gives the cause and the remedy."""


class BackendFailed(Exception):
    """This backend cannot serve the model here, but the reference may. All ranks raise it together."""
