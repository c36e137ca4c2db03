"""Tiny tokenizers of the families' kinds, and chat templates in the families' styles."""

import string
from types import SimpleNamespace
from unittest.mock import patch

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from paceline.v1 import generation_pb2 as pb
from paceline_engine.vocabulary import Vocabulary
from paceline_verifier.inputs.prompter import Prompter
from paceline_verifier.settings import VerifierSettings
from tests.tiny import byte_tokenizer

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
UNMARKED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CONTROLS = [*SPECIAL, *UNMARKED, "[INST]"]
ORDINARY = ["\n\n\n", "<table>", "<code>", "<EMAIL>", "paceline"]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
PHI = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content | trim }}<|end|>{% endfor %}<|assistant|>"
EVERY_FIELD = (
    "{{ bos_token }}[INST]<code>{{ note }}{{ documents_ | default([]) | tojson(ensure_ascii=true) }}"
    "{% for tool in tools or [] %}{{ tool | tojson }}{{ tool | string }}"
    "{% for key in tool.function.parameters %}<{{ key }}>{% endfor %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}{{ m.tool_call_id }}"
    "{{ m.content.replace('/no_think', '') | trim }}{{ m.reasoning | lower }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.id }}{{ call.function.name }}"
    "{{ call.function.arguments | tojson }}</tool_call>{% endfor %}<|im_end|> {% endfor %}{{ eos_token }}"
)


def byte_level(**flags):
    backend = byte_tokenizer().backend_tokenizer
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    return _with_added_tokens(backend, **flags)


def sentencepiece(prepend="first", **flags):
    """A unigram model that has the special tokens as pieces too. `prepend` is "legacy" for Llama 2's way."""
    pieces = [(each, 0.0) for each in ["<unk>", *SPECIAL]] + [(f"<0x{at:02X}>", -20.0) for at in range(256)]
    pieces += [(each, -5.0) for each in [*string.ascii_letters, *string.punctuation, "▁", "▁one", "im", "<|"]]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0, byte_fallback=True))
    if prepend == "legacy":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend, split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return _with_added_tokens(backend, **flags)


def _with_added_tokens(backend, normalized=False, **flags):
    backend.add_special_tokens([AddedToken(each, normalized=normalized, **flags) for each in SPECIAL])
    backend.add_tokens([AddedToken(each, normalized=False) for each in [*UNMARKED, "[INST]", *ORDINARY]])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def prompter_of(tokenizer, template=None, **settings):
    checkpoint = SimpleNamespace(
        tokenizer=tokenizer,
        vocabulary=Vocabulary.of(tokenizer.get_vocab(), tokenizer.added_tokens_decoder),
    )
    with patch("paceline_verifier.inputs.prompter.read_defaults"):  # there is no model to read them from
        return Prompter(checkpoint, VerifierSettings(model="tiny", chat_template=template, **settings))


def chat(*turns, **fields):
    """A turn is a role and a content, and then perhaps a dict of further fields."""
    messages = [pb.ChatMessage(role=role, content=text, **dict(*more)) for role, text, *more in turns]
    return pb.TokenizeRequest(chat=pb.Chat(messages=messages, **fields))


def ids_of(prompter, request):
    return prompter.prompt(request, 1 << 20)
