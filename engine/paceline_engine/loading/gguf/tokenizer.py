"""The tokenizer and the chat templates in a GGUF file. It splits text as llama.cpp does.

transformers' own conversion is not used. It adds tokens that the file lacks and keeps the padding ids, so
its vocabulary is not the original's, and it splits as GPT-2 does for any pre-tokenizer that it does not know.
"""

import re
from dataclasses import dataclass

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from paceline_engine.errors import ModelError
from paceline_engine.loading.gguf.file import GgufFile
from paceline_engine.loading.gguf.special_tokens import end_ids, token_id, typed_tokens
from paceline_engine.vocabulary import SPACE_MARK

_ELSEWHERE = "name the original model with --tokenizer"
_PADDING = re.compile(r"\[PAD\d+\]")  # the converter's name for an embedding row that has no token
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+)|{_LEAD}(?:{_UPPER}+{_LOWER}*)"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN3_5 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_O200K = rf"(?:{_CASED_WORD}){_CONTRACTION}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _PreTokenizer:
    patterns: tuple[str, ...]  # each splits the pieces that the one before has left
    ignore_merges: bool = False  # a piece that is in the vocabulary is one token, whatever the merges say
    add_bos: bool = False  # unless the file says otherwise


# By `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer((_GPT2,)),
    "smollm": _PreTokenizer((r"\p{N}", _GPT2)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"),
        _PreTokenizer((_LLAMA3,), ignore_merges=True, add_bos=True),
    ),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _PreTokenizer((_LLAMA3,))),
    "tekken": _PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer((_QWEN2,))),
    "qwen35": _PreTokenizer((_QWEN3_5,)),
    "gpt-4o": _PreTokenizer((_O200K,)),
}


def read_tokenizer(file: GgufFile) -> PreTrainedTokenizerBase:
    """Raises ModelError."""
    from gguf import TokenType

    model, typed = file.get("tokenizer.ggml.model", str), typed_tokens(file)
    if not typed:
        raise ModelError(f"it has no tokenizer; {_ELSEWHERE}")
    if model not in ("gpt2", "llama", "gemma4"):
        raise ModelError(f"its tokenizer is of the kind {model!r}, which is not supported; {_ELSEWHERE}")
    if model != "gpt2":  # the converter writes plain spaces in added tokens
        typed = [(token.replace(" ", SPACE_MARK), kind) for token, kind in typed]
    for end in end_ids(file):  # some files have them as ordinary tokens, which text would never match
        if typed[end][1] == TokenType.NORMAL:
            typed[end] = typed[end][0], TokenType.CONTROL
    ids = _ids(typed)
    roles = {name: typed[at] for name, role in _ROLES.items() if (at := token_id(file, role)) is not None}
    # A role makes a token special. Some files pad with id 0, which is "!".
    named = {
        name: token
        for name, (token, kind) in roles.items()
        if token in ids and (kind != TokenType.NORMAL or name == "bos_token")
    }
    if model == "gpt2":
        pre = _pre_tokenizer(file)
        backend, add_bos, spaced = _byte_level(file, ids, pre), pre.add_bos, False
    else:
        prefix = file.get("tokenizer.ggml.add_space_prefix", bool)
        prefix = model == "llama" if prefix is None else prefix
        merges = _merges(file) if model == "gemma4" else _merges_by_score(file, typed)
        backend, add_bos, spaced = (
            _sentencepiece(ids, merges, named.get("unk_token"), prefix),
            True,
            not prefix,
        )
    backend.add_tokens(
        [
            # Gemma has runs of spaces as added tokens, which match only once the spaces have been replaced.
            AddedToken(
                token, special=kind != TokenType.USER_DEFINED, normalized=spaced and SPACE_MARK in token
            )
            for token, kind in typed
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED) and token in ids
        ]
    )
    stated = file.get("tokenizer.ggml.add_bos_token", bool)
    add_bos = add_bos if stated is None or model == "gemma4" else stated  # early Gemma 4 files have it wrong
    bos = named.get("bos_token") if add_bos else None
    eos = named.get("eos_token") if file.get("tokenizer.ggml.add_eos_token", bool) else None
    backend.post_processor = _surrounding(bos, eos, ids)
    return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend, chat_template=_chat_templates(file, bos), **named
    )


def _ids(typed: list[tuple[str, int]]) -> dict[str, int]:
    from gguf import TokenType

    ids: dict[str, int] = {}
    for index, (token, kind) in enumerate(typed):
        is_padding = kind != TokenType.NORMAL and _PADDING.fullmatch(token)
        if token and not is_padding and ids.setdefault(token, index) != index:
            raise ModelError(f"its tokens {ids[token]} and {index} are both {token!r}; {_ELSEWHERE}")
    return ids


def _pre_tokenizer(file: GgufFile) -> _PreTokenizer:
    name = file.get("tokenizer.ggml.pre", str)
    if name in (None, "default"):
        raise ModelError(f"it does not say how to split text (tokenizer.ggml.pre); {_ELSEWHERE}")
    if name not in PRE_TOKENIZERS:
        raise ModelError(f"its pre-tokenizer {name!r} is not supported; {_ELSEWHERE}")
    return PRE_TOKENIZERS[name]


def _byte_level(file: GgufFile, ids: dict[str, int], pre: _PreTokenizer) -> Tokenizer:
    backend = Tokenizer(BPE(ids, _merges(file), ignore_merges=pre.ignore_merges))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    ids: dict[str, int], merges: list[tuple[str, str]], unknown: str | None, prefix: bool
) -> Tokenizer:
    """With `prefix`, a space goes before the text, and after each added token."""
    backend = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    marking = normalizers.Replace(" ", SPACE_MARK)
    backend.normalizer = (
        normalizers.Sequence([normalizers.Prepend(SPACE_MARK), marking]) if prefix else marking
    )
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefix else steps)
    return backend


def _merges(file: GgufFile) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in file.array("tokenizer.ggml.merges", str)]


def _merges_by_score(file: GgufFile, typed: list[tuple[str, int]]) -> list[tuple[str, str]]:
    """SentencePiece has no list of merges. It joins the pair that makes the token with the best score."""
    from gguf import TokenType

    stored = file.array("tokenizer.ggml.scores", float, len(typed))
    ids = {token: index for index, (token, kind) in enumerate(typed) if kind == TokenType.NORMAL}
    scores = {token: stored[index] for token, index in ids.items()}
    if len(set(scores.values())) == 1:  # converted from a tokenizer.json, which numbers tokens as it merges
        scores = {token: -index for token, index in ids.items()}
    return generate_merges(ids, scores)  # type: ignore[no-any-return]


def _surrounding(bos: str | None, eos: str | None, ids: dict[str, int]) -> processors.TemplateProcessing:
    """A template cannot hold a token with a space or a colon in it, so these go by their roles."""
    ends = {role: token for role, token in (("bos", bos), ("eos", eos)) if token}
    return processors.TemplateProcessing(
        single=[piece for piece in ("bos", "$A", "eos") if piece in ("$A", *ends)],
        special_tokens=[{"id": role, "ids": [ids[token]], "tokens": [token]} for role, token in ends.items()],
    )


def _chat_templates(file: GgufFile, bos: str | None) -> str | dict[str, str] | None:
    """llama.cpp starts every chat with `bos`, so some exporters take it out of the template."""

    def with_bos(template: str) -> str:
        return (
            "{{ bos_token }}" + template
            if bos and bos not in template and "bos_token" not in template
            else template
        )

    default, key = file.get("tokenizer.chat_template", str), "tokenizer.chat_templates"
    default = default and with_bos(default)
    if not file.is_array(key):
        return default
    names = file.array(key, str)
    others = {name: with_bos(file.require(f"tokenizer.chat_template.{name}", str)) for name in names}
    return others | ({"default": default} if default else {})
