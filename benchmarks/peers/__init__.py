"""Paceline beside llama.cpp, transformers and PACE."""
