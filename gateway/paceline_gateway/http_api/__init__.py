"""The OpenAI-compatible HTTP API, and the pages that the gateway serves."""
