"""Continuing a request on another verifier."""
