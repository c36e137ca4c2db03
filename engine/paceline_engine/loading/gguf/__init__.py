"""GGUF files, read as the transformers model, config and tokenizer that llama.cpp converted them from.

The gguf package is imported only once a file is opened, so that the GPU benchmark runs without it.
"""
