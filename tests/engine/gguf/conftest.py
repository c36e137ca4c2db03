import functools
from dataclasses import dataclass
from typing import Any

import pytest

from tests.engine.gguf.models import MODELS
from tests.engine.gguf.writing import model_metadata, model_tensors, tokenizer_metadata, write_gguf
from tests.tiny import byte_tokenizer, reference_model, save_tiny

# As in Q4_K_M, the matrices of one layer differ in their types.
_MIXED = {"token_embd": "Q6_K", "attn_v": "Q6_K", "ffn_down": "Q5_K", "output.": "Q8_0", "ssm_alpha": "Q4_0"}


@dataclass(frozen=True)
class Converted:
    path: str
    folder: str  # of the checkpoint that it was made from
    model: Any  # transformers', with the weights that the gguf package decodes from the file
    metadata: dict
    tensors: dict


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """`converted(name, kind)` is one of MODELS as a GGUF file. It is shared, so leave it as it is."""

    @functools.cache
    def folder_of(name):
        return save_tiny(tmp_path_factory.mktemp(name), **MODELS[name])

    @functools.cache
    def convert(name="llama3", kind="mixed"):
        def kind_of(tensor):
            if kind != "mixed":
                return kind
            if name == "gpt-oss" and "_exps" in tensor:
                return "MXFP4"
            return next((each for part, each in _MIXED.items() if part in tensor), "Q4_K")

        model = reference_model(folder_of(name))
        for layer in model.model.layers:
            if hasattr(layer, "layer_scalar"):
                layer.layer_scalar.fill_(0.8)
        metadata = model_metadata(model) | tokenizer_metadata(byte_tokenizer(), model.config.vocab_size)
        tensors = model_tensors(model, kind_of)
        path = write_gguf(tmp_path_factory.mktemp("gguf") / f"{name}-{kind}.gguf", metadata, tensors)
        return Converted(path, folder_of(name), model, metadata, tensors)

    return convert


@pytest.fixture
def edited(converted, tmp_path):
    """`edited(metadata, tensors)` is the path of a tiny Llama with these changes. None removes an entry."""

    def edit(metadata=(), tensors=(), *, base=None, name="model.gguf", **options):
        base = base or converted()
        kept = {key: each for key, each in (base.tensors | dict(tensors)).items() if each is not None}
        return write_gguf(tmp_path / name, base.metadata | dict(metadata), kept, **options)

    return edit
