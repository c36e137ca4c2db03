"""Targets that follow a known rule, and for each method a head whose weights are built to be always right.

A token has three digits. The first two each count up by one from token to token, and the third is a soft
choice, which sampling makes with the request's noise. Every head reads the first digit only from the target's
hidden states and the second only from the token, so a row or a token that is out of place makes it wrong.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from paceline_engine.settings import HeadSettings
from tests.engine.loading.editing import edit_config, edit_tensors
from tests.heads import cases

METHODS = ["mtp", "eagle3", "dflash", "assistant"]
BLOCK_SIZE = 6

_BASES = _FIRST, _SECOND, _THIRD = 5, 6, 3
_COUNT, _LOWEST_ID = _FIRST * _SECOND * _THIRD, 3  # all are printable ASCII
_MASK = 280
# A state has the first two digits, one-hot, and then a constant.
_SIZE = _FIRST + _SECOND + 1
# Of logits. The step is a whole number of 127ths of the margin, so int8 does not round it.
_MARGIN, _CHOICE_STEP = 12.7, 0.7
_HEAD_SIZE, _ROPE_THETA = 16, 500.0
_WRITES_RESIDUAL = re.compile(r"(o_proj|out_proj|down_proj)(\.weight)?$")


@dataclass(frozen=True)
class Pair:
    target: str
    head: str | None

    @property
    def source(self):
        return self.head or "mtp"

    def settings(self, quantization="none"):
        return HeadSettings(checkpoint=self.head, quantization=quantization)


def ruled(length, start=0):
    """Tokens that follow the rule. They are also what greedy decoding gives."""
    return [
        _LOWEST_ID + (at % _FIRST * _SECOND + at % _SECOND) * _THIRD for at in range(start, start + length)
    ]


def build(method, folder):
    name, rewrite_head = {
        "mtp": ("mtp-qwen3.5", _mtp),
        "eagle3": ("eagle3-specforge", _eagle3),
        "dflash": ("dflash", _dflash),
        "assistant": ("gemma4-assistant", _assistant),
    }[method]
    case = cases.build(name, folder)
    _rewrite_target(case.target, norm=0.0 if method == "mtp" else 1.0)  # Qwen3.5's norms add 1
    rewrite_head(case.head or case.target)
    return Pair(str(case.target), case.head and str(case.head))


def _unit(width):
    """What a state's three entries are after a norm."""
    return (width / 3) ** 0.5


def _padded(matrix, rows, columns):
    return torch.nn.functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix)))


def _advance(first=None, second=None, constant=0.0):
    """The matrix that counts each digit up by so much, or drops it."""
    blocks = [
        torch.zeros(base, base) if steps is None else torch.eye(base).roll(steps, 0)
        for steps, base in ((first, _FIRST), (second, _SECOND))
    ]
    return torch.block_diag(*blocks, torch.tensor([[constant]]))


def _states(ids):
    first, second, _ = torch.unravel_index((ids - _LOWEST_ID) % _COUNT, _BASES)
    return torch.cat([torch.eye(_FIRST)[first], torch.eye(_SECOND)[second], torch.ones(len(ids), 1)], 1)


def _output_matrix(rows, width):
    """From a token's normalised state to the next token's logits."""
    ids, matrix = torch.arange(_COUNT) + _LOWEST_ID, torch.zeros(rows, _SIZE)
    matrix[ids] = _MARGIN * _states(ids) @ _advance(1, 1)
    matrix[ids, -1] = -_CHOICE_STEP * ((ids - _LOWEST_ID) % _THIRD)
    return _padded(matrix, rows, width) / _unit(width)


def _passing_through(tensors, norm=1.0):
    """No layer changes the hidden state, and no norm has a weight."""
    for name, tensor in tensors.items():
        if _WRITES_RESIDUAL.search(name):
            tensor.zero_()
        elif "norm" in name or name.endswith("layer_scalar"):
            tensor.fill_(norm)
    return tensors


def _rewrite_target(folder, norm):
    def change(tensors):
        (table,) = (name for name in tensors if name.endswith("embed_tokens.weight"))
        rows, width = tensors[table].shape
        states = _states(torch.arange(rows))
        states[_MASK, :-1] = 0
        own = {
            table: _padded(states, rows, width) * _unit(width),
            "lm_head.weight": _output_matrix(rows, width),
        }
        return _passing_through(tensors, norm) | own

    edit_tensors(folder, change)
    if text := json.loads(Path(folder, "config.json").read_bytes()).get("text_config"):
        text |= {"tie_word_embeddings": False, "final_logit_softcapping": None}
        edit_config(folder, text_config=text, tie_word_embeddings=False)


def _joining(rows, width):
    """From a token's embedding and the state before it, side by side, to that token's state."""
    return torch.cat([_padded(_advance(None, 0, 1.0), rows, width), _padded(_advance(1), rows, width)], 1)


def _mtp(folder):
    edit_tensors(folder, lambda tensors: tensors | {"mtp.fc.weight": _joining(64, 64)})


def _assistant(folder):
    own = {
        "pre_projection.weight": _joining(32, 64),
        "post_projection.weight": torch.eye(64, 32) * _unit(64) / _unit(32),
        "model.embed_tokens.weight": _output_matrix(296, 32),
    }
    own["pre_projection.weight"][:, :64] /= 8  # Gemma scales its embeddings by the root of their width
    edit_tensors(folder, lambda tensors: _passing_through(tensors) | own)


def _looking_back(distance, width):
    """One head's rows of q_proj, so that it attends this many positions back. At 0, also those of k_proj."""
    angles = -distance * _ROPE_THETA ** -(torch.arange(0, _HEAD_SIZE, 2) / _HEAD_SIZE)
    rows = torch.zeros(_HEAD_SIZE, width)
    rows[:, _SIZE - 1] = 8 * torch.cat([angles.cos(), angles.sin()])
    return rows


def _eagle3(folder):
    """Each row attends to itself alone, and its value is what turns the last state into the next."""
    itself = _looking_back(0, 64)
    values = _joining(32, 32) - torch.cat([torch.zeros(32, 32), torch.eye(32)], 1)
    own = {
        "fc.weight": torch.eye(32, 96),
        "midlayer.self_attn.q_proj.weight": itself.repeat(4, 1),
        "midlayer.self_attn.k_proj.weight": itself.repeat(2, 1),
        "midlayer.self_attn.v_proj.weight": values,
        "midlayer.self_attn.o_proj.weight": _padded(torch.eye(_SIZE), 32, 64),
        "lm_head.weight": _output_matrix(293, 32)[_LOWEST_ID:][:96],
        "d2t": torch.full((96,), _LOWEST_ID),
    }
    edit_tensors(folder, lambda tensors: _passing_through(tensors) | own)


def _dflash(folder):
    """Row j takes the second digit from the block's first row, and the first from a block's length back."""
    distances = range(1, BLOCK_SIZE + 1)
    # The logits are for the token after a state, so each digit is counted up by one less than its distance.
    outputs = [_advance(None, distance - 1) for distance in distances[:-1]] + [_advance(BLOCK_SIZE - 1)]
    outputs[-1] *= _unit(32) / (32 / 2) ** 0.5  # the context's states have only two entries
    attention = {
        "q_proj": torch.cat([_looking_back(distance, 32) for distance in distances]),
        "k_proj": _looking_back(0, 32).repeat(2, 1),
        "v_proj": torch.eye(_HEAD_SIZE, 32).repeat(2, 1),
        "o_proj": torch.cat([_padded(each, 32, _HEAD_SIZE) for each in outputs], 1),
    }
    own = {f"layers.0.self_attn.{name}.weight": matrix for name, matrix in attention.items()}
    own |= {
        "layers.0.self_attn.q_norm.weight": torch.full((_HEAD_SIZE,), 100.0),
        "fc.weight": _padded(_advance(0, None, 1.0), 32, 96),
    }
    edit_tensors(folder, lambda tensors: _passing_through(tensors) | own)
    shape = {"num_attention_heads": BLOCK_SIZE, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    edit_config(folder, block_size=BLOCK_SIZE, **shape)
