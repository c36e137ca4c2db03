"""Changes a saved model's files, and shows what loading then gives."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load, save_file

from paceline_engine.batch import Span
from paceline_engine.errors import ModelError
from tests.engine import running

TOKENS = running.random_tokens(40)


def logits_of(runner):
    return running.run(runner, [Span(TOKENS, 0, [0, 1], outputs=40)])[0]


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def edit_tensors(folder, change):
    """`change` takes the tensors by name, and returns those to save."""
    path = Path(folder, "model.safetensors")
    tensors = change(load(path.read_bytes()))
    save_file({name: each.contiguous() for name, each in tensors.items()}, path, {"format": "pt"})


def refusal(name, backend=None, **options):
    with pytest.raises(ModelError) as caught:
        running.load(name, backend, **options)
    return str(caught.value)
