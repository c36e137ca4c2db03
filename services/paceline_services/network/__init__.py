"""Addresses, connections, discovery and TLS."""
