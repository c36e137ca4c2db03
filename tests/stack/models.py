"""Tiny models that behave in a chosen way."""

import functools
from contextlib import contextmanager

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.tiny import byte_tokenizer, reference_model, save_tiny


@functools.cache
def endless():
    """The usual tokens, of which none is EOS, so that every answer runs to its limit."""
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = None
    return tokenizer


@functools.cache
def swapped():
    """The usual tokens, with the ids 5 and 9 exchanged."""
    tokenizer = byte_tokenizer()
    ids = tokenizer.get_vocab()
    first, second = tokenizer.convert_ids_to_tokens([5, 9])
    ids[first], ids[second] = 9, 5
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(ids, [])), bos_token="<s>", eos_token="</s>"
    )


@contextmanager
def editing(folder):
    model = reference_model(folder)
    with torch.no_grad():
        yield model
    model.save_pretrained(folder)


def save_reciter(folder, tokens, tokenizer=None):
    """A GPT-2 that sees only positions: after any n tokens, it says tokens[n]."""
    with editing(save_tiny(folder, "gpt2", tokenizer=tokenizer, tie_word_embeddings=False)) as model:
        for parameter in model.transformer.parameters():
            parameter.zero_()
        model.transformer.ln_f.weight += 1
        model.lm_head.weight.copy_(model.transformer.ln_f(model.lm_head.weight))
        model.transformer.wpe.weight[: len(tokens) - 1] = model.lm_head.weight[tokens[1:]]
    return str(folder)


def save_padded(folder, source, rows):
    """`source` with more rows than tokens. One of the new rows always has the best logit."""
    model = reference_model(source)
    tokens = model.config.vocab_size
    model.resize_token_embeddings(tokens + rows, mean_resizing=False)
    with torch.no_grad():
        model.lm_head.weight[tokens:] = 100 * torch.randn(rows, model.config.hidden_size)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)
