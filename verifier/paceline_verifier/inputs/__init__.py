"""From a client's message to token ids and resolved options."""
