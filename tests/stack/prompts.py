"""Prompts for tiny models, and what transformers makes of them."""

import functools
import random

import torch

from tests.tiny import byte_tokenizer, greedy_reference, reference_model

TOKENIZER = byte_tokenizer()
EOS = TOKENIZER.eos_token_id
VOCABULARY = len(TOKENIZER)

_reference_model = functools.cache(reference_model)


def prompt_of(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(VOCABULARY - 2), k=length)


def reference(folder, prompt, max_tokens=24):
    return list(_reference(folder, tuple(prompt), max_tokens))


@functools.cache
def _reference(folder, prompt, max_tokens):
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other are ten times slower
    return greedy_reference(_reference_model(folder), list(prompt), max_tokens)


def accepted(answers):
    return sum(answer.speculation.accepted_tokens for answer in answers)
