"""Receiving and parsing request bodies, within limits."""
