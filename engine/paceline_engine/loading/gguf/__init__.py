"""GGUF files, read as the transformers model, config and tokenizer that llama.cpp converted them from."""
