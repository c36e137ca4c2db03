"""Small tokenizers of the common kinds, trained on one text so that their merges differ."""

import functools
import json

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

TEXT = (
    "The keeper counted 1250 steps, then 365 more.\n\nShe didn't stop: the lighthouse was there.\n"
    "def count(steps):\n    if steps:\n        return steps + 100\n    return 0\n\n"
    "Die Tür öffnet früh. 灯台の光 🙂 and the light went on."
)
KINDS = ("gpt2", "llama3", "sentencepiece", "metaspace", "bytes")

_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
# Joins line breaks to punctuation, and takes digits in threes.
_GROUPING = r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"
_CONTROLS = {
    "gpt2": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    "llama3": ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<think>"],
}


@functools.cache
def trained(kind):
    """None has an EOS, so every answer runs to its limit."""
    backend = _sentencepiece(kind) if kind in ("sentencepiece", "metaspace") else _byte_level(kind)
    backend.add_special_tokens(_CONTROLS.get(kind, ["<s>", "</s>"]))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def _byte_level(kind):
    backend = Tokenizer(models.BPE())
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind != "llama3")]
    splits = {
        "llama3": [pre_tokenizers.Split(Regex(_GROUPING), "isolated")],
        "gpt2": [pre_tokenizers.Digits(individual_digits=True)],
    }
    backend.pre_tokenizer = pre_tokenizers.Sequence(splits.get(kind, []) + steps)
    backend.decoder = decoders.ByteLevel()
    size = {"bytes": 256, "gpt2": 330, "llama3": 400}[kind]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([TEXT], trainer)
    return backend


def _sentencepiece(kind):
    """Characters beyond ASCII fall back to bytes. Both kinds put a space before a text, each in its way."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=100 if kind == "metaspace" else 140, show_progress=False)
    learner.train_from_iterator([TEXT.encode("ascii", "ignore").decode()], trainer)
    model = json.loads(learner.to_str())["model"]
    ids = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    backend = Tokenizer(models.BPE(ids, [tuple(pair) for pair in model["merges"]], byte_fallback=True))
    if kind == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend(_MARK), normalizers.Replace(" ", _MARK)]
        )
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return backend


def ids_of(kind, text):
    """The tokenizer's own encoding of a text that starts with a space, which SentencePiece adds itself."""
    assert text.startswith(" ")
    return trained(kind).encode(text[1:] if kind == "sentencepiece" else text, add_special_tokens=False)
