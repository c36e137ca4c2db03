"""Small trained tokenizers, as GGUF metadata."""

import functools
import io

from gguf import TokenType
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.engine.gguf.writing import tokenizer_metadata
from tests.trained_tokenizers import TEXT

MARK = "\N{LOWER ONE EIGHTH BLOCK}"
# Each pre-tokenizer splits this in its own way.
SAMPLE = TEXT + " THEY'RE in camelCase, I'd say: 1234567 a/b.\n/c  \t x\r\n\r\n नमस्ते e\u0301a    end  "
UNSEEN = "  Zebras\n\n\nquiz   42%  ☃"


@functools.cache
def _unsplit_bpe():
    """Trained on whole lines, so that its merges cross every boundary that a pre-tokenizer might draw."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([SAMPLE[at : at + 4] for at in range(len(SAMPLE))], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>")
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def byte_level(pre):
    """With one token that no merge leads to."""
    metadata = tokenizer_metadata(tokenizer := _unsplit_bpe(), len(tokenizer) + 3, pre)
    metadata["tokenizer.ggml.tokens"][len(tokenizer)] = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}lighthouse"
    metadata["tokenizer.ggml.token_type"][len(tokenizer)] = int(TokenType.NORMAL)
    return metadata


@functools.cache
def sentencepiece(*, like_gemma):
    """The model and its metadata. Gemma's has no leading space, and has runs of spaces as added tokens."""
    added = ["<start_of_turn>", "\n", "\n\n", MARK * 2, MARK * 3] if like_gemma else []
    SentencePieceTrainer.train(
        sentence_iterator=iter(SAMPLE.splitlines()),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=440,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=not like_gemma,
        user_defined_symbols=added,
        minloglevel=2,
    )
    model = SentencePieceProcessor(model_proto=trained.getvalue())
    pieces = [model.id_to_piece(index) for index in range(len(model))]

    def kind(index):
        tests = {"UNKNOWN": model.is_unknown, "CONTROL": model.is_control, "BYTE": model.is_byte}
        usual = "USER_DEFINED" if pieces[index] in added else "NORMAL"
        return int(TokenType[next((name for name, test in tests.items() if test(index)), usual)])

    return model, {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [piece.replace(MARK, " ") if piece in added else piece for piece in pieces],
        "tokenizer.ggml.scores": [model.get_score(index) for index in range(len(model))],
        "tokenizer.ggml.token_type": [kind(index) for index in range(len(model))],
        "tokenizer.ggml.add_space_prefix": False if like_gemma else None,
    }


def gemma4():
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Replace(" ", MARK)
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=["<s>", "<turn|>"], show_progress=False)
    backend.train_from_iterator([*SAMPLE.split("\n"), "\n\n"], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<turn|>")
    metadata = tokenizer_metadata(tokenizer, len(tokenizer), None) | {"tokenizer.ggml.model": "gemma4"}
    metadata["tokenizer.ggml.tokens"] += [f"<0x{byte:02X}>" for byte in range(256)]
    metadata["tokenizer.ggml.token_type"] += [int(TokenType.BYTE)] * 256
    return metadata
