"""Whether a harmful request can hurt another, or the server."""
