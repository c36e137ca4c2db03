"""Drafting for a target whose tokenizer is not the draft's, by way of the bytes that tokens spell."""
