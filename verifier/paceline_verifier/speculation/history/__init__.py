"""The index of earlier prompts and answers that the `history` source drafts from."""
