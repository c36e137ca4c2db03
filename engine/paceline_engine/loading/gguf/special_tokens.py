"""A GGUF file's tokens with a role, and the sampling that it recommends."""

from typing import Any

from paceline_engine.errors import ModelError
from paceline_engine.loading.gguf.file import GgufFile

TOKENS = "tokenizer.ggml.tokens"

# A file names one EOS token, where generation_config.json lists several. llama.cpp finds the others by name.
_ENDS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "<\N{FULLWIDTH VERTICAL LINE}end\N{LOWER ONE EIGHTH BLOCK}of\N{LOWER ONE EIGHTH BLOCK}sentence"
    "\N{FULLWIDTH VERTICAL LINE}>",
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def typed_tokens(file: GgufFile) -> list[tuple[str, int]]:
    """Each token with its TokenType, by id. Empty if the file has no tokenizer."""
    from gguf import TokenType

    tokens, key = file.array(TOKENS, str) if file.is_array(TOKENS) else [], "tokenizer.ggml.token_type"
    kinds = file.array(key, int, len(tokens)) if file.is_array(key) else [TokenType.NORMAL] * len(tokens)
    return list(zip(tokens, kinds, strict=True))


def token_id(file: GgufFile, role: str) -> int | None:
    """`role` is such as "bos" or "padding"."""
    key, count = (
        f"tokenizer.ggml.{role}_token_id",
        len(file.array(TOKENS, str)) if file.is_array(TOKENS) else 0,
    )
    if (index := file.get(key, int)) is None and file.get("tokenizer.ggml.model", str) == "llama":
        index = _SENTENCEPIECE_IDS.get(role)
    if index is not None and count and not 0 <= index < count:
        if role in ("bos", "eos"):
            raise ModelError(f"its metadata has {key} = {index}, but there are only {count} tokens")
        return None  # some configs have -1 for "none"
    return index


def end_ids(file: GgufFile) -> list[int]:
    """The tokens that end an answer."""
    from gguf import TokenType

    ids = {
        token: index
        for index, (token, kind) in enumerate(typed_tokens(file))
        if token in _ENDS or (token == "</s>" and kind == TokenType.CONTROL)  # Gemma's is an HTML tag
    }
    if "<|return|>" in ids and "<|call|>" in ids:  # gpt-oss goes on from its reasoning after <|end|>
        ids.pop("<|end|>", None)
    stated = (token_id(file, role) for role in ("eos", "eot", "eom"))
    return sorted({*ids.values(), *(index for index in stated if index is not None)})


def generation_fields(file: GgufFile) -> dict[str, Any]:
    """As in generation_config.json."""
    fields: dict[str, Any] = {
        name: file.get(f"general.sampling.{key}", float) for key, name in _SAMPLING.items()
    }
    fields["top_k"] = file.get("general.sampling.top_k", int)
    return {name: value for name, value in fields.items() if value is not None}
