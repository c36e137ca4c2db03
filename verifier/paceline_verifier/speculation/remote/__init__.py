"""Draft models on proposers."""
