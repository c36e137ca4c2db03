"""Paceline beside transformers and llama.cpp."""
