"""Tiny checkpoints with draft heads, and the logits that each head's reference implementation gives."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM
from transformers.modeling_layers import MtpModel

from tests.published import save_published
from tests.tiny import byte_tokenizer, reference_model

RECORDED = Path(__file__).resolve().parent / "recorded"  # written by record.py
DEPTH = 3
TOKENS = torch.randint(256, (45,), generator=torch.Generator().manual_seed(0)).tolist()
# The values of t that have logits: the start, both sides of a page boundary, and near the end.
POSITIONS = [0, 5, 30, 31, 32, 33, 40]


@dataclass(frozen=True)
class Case:
    """`logits[d, t]` predicts token t + 2 + d, once the target has computed positions 0 to t.

    Token t + 1 is the last one sampled. An autoregressive head is fed the d tokens after it as if it had
    drafted them; for DFlash, the logits are those of row d + 1 of a whole block. They are -inf for a token
    that the head cannot draft, and NaN where t is not in POSITIONS.
    """

    target: Path
    head: Path | None  # None for MTP, whose tensors are in the target's files
    tokens: list[int]
    logits: torch.Tensor


def build(name, folder):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        target, head, rows = CASES[name](Path(folder))
    logits = torch.full((DEPTH, len(TOKENS), rows.shape[-1]), torch.nan)
    logits[:, POSITIONS] = rows
    return Case(Path(target), head, list(TOKENS), logits)


def random_weight(*shape):
    """Norms are far from 1 and from each other, so that a missing or swapped one changes the logits."""
    return torch.rand(shape) + 0.5 if len(shape) == 1 else torch.randn(shape) * 0.2


def _qwen_mtp(folder, family, *, stacked_experts=False):
    # MtpModel takes its class of norm from the last layer, which has full attention in published models too.
    target, plain = save_published(folder, family, layer_types=["linear_attention"] * 3 + ["full_attention"])
    if stacked_experts:
        layer = _layer_like(target, "model.language_model.layers.3.")
    else:
        layer = _layer_like(plain, "model.layers.3.")
    head = {f"layers.0.{name}": tensor for name, tensor in layer.items()}
    head["fc.weight"] = random_weight(64, 128)
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"{norm}.weight"] = random_weight(64) - 1  # these norms multiply by 1 + weight
    _add_head(target, "mtp.", head, mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False)

    model = reference_model(target)
    # transformers reads these tensor names, but not Qwen3.5's config key.
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\."]
    return target, None, _mtp_logits(model)


def _deepseek_style_mtp(folder, family):
    target, plain = save_published(folder, family)
    model = reference_model(plain)
    head = _layer_like(plain, "model.layers.1.")
    head |= {f"{norm}.weight": random_weight(64) for norm in ("enorm", "hnorm", "shared_head.norm")}
    head["eh_proj.weight"] = random_weight(64, 128)
    head["embed_tokens.weight"] = model.get_input_embeddings().weight.clone()
    head["shared_head.head.weight"] = model.lm_head.weight.clone()
    _add_head(target, "model.layers.2.", head, num_nextn_predict_layers=1)

    model.config.name_or_path = target
    # transformers finds the head by this pattern, which has the layer numbers of the full-size models.
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]
    return target, None, _mtp_logits(model)


def _layer_like(checkpoint, prefix):
    """New weights for the layer whose names start with `prefix`, under the rest of their names."""
    return {
        name.removeprefix(prefix): random_weight(*tensor.shape)
        if tensor.ndim > 1
        else tensor + (random_weight(*tensor.shape) - 1) * (1 if "norm" in name else 0.2)
        for name, tensor in load_file(Path(checkpoint) / "model.safetensors").items()
        if name.startswith(prefix)
    }


def _add_head(target, prefix, head, **fields):
    weights, path = Path(target) / "model.safetensors", Path(target) / "config.json"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors | {prefix + name: tensor for name, tensor in head.items()}, weights)
    config = json.loads(path.read_bytes())
    text = config.get("text_config", config)
    text.pop("num_mtp_layers", None)  # transformers' own name, which published configs lack
    text.update(fields)
    path.write_text(json.dumps(config))


def _mtp_logits(model):
    """Drafts deeper by running the one layer on its own output, with no cache."""
    mtp, ids = MtpModel.from_pretrained(model).eval(), torch.tensor([TOKENS])
    target_states = model.model(ids, use_cache=False).last_hidden_state

    def draft(t):
        states = target_states[:, : t + 1]
        for end in range(t + 2, t + 2 + DEPTH):
            output = mtp.forward_layer(0, states, torch.arange(1, end)[None], None, input_ids=ids[:, 1:end])
            states = torch.cat([states, output[:, -1:]], dim=1)
        return mtp.shared_head(states[0, -DEPTH:])

    return torch.stack([draft(t) for t in POSITIONS], dim=1)


def _gemma4_assistant(folder, *, centroids, **target_options):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<unused0>", "<unused1>", "<unused2>"])  # 296 tokens, which make 8 equal clusters
    target, plain = save_published(folder, "gemma4", tokenizer=tokenizer, **target_options)
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_attention_heads": 4,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "max_position_embeddings": 512,
        # These must be the target's, whose keys and values the assistant reads.
        "num_key_value_heads": 2,
        "head_dim": 16,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "sliding_window": 8,
    }
    config = Gemma4AssistantConfig(
        text_config={"model_type": "gemma4_text", **text},
        backbone_hidden_size=64,
        use_ordered_embeddings=centroids,
        num_centroids=8,
        centroid_intermediate_top_k=3,
    )
    torch.manual_seed(1)
    assistant = Gemma4AssistantForCausalLM(config)
    for name, tensor in assistant.state_dict().items():
        if name.endswith("token_ordering"):
            tensor.copy_(torch.randperm(len(tensor)))
        else:
            # Gemma 4 does not scale its scores, so with a q norm near 1 a single key would hide the others.
            tensor.copy_(random_weight(*tensor.shape) * (0.3 if "q_norm" in name else 1))
    assistant.save_pretrained(folder / "head")
    return target, folder / "head", _assistant_logits(reference_model(plain), folder / "head")


def _assistant_logits(model, head):
    """As transformers has it, every query is at position t + 1, and a window of W holds keys t - W to t."""
    assistant = Gemma4AssistantForCausalLM.from_pretrained(head, attn_implementation="eager")
    ids = torch.tensor([TOKENS])
    target = model.model(ids, use_cache=False, return_shared_kv_states=True)
    embeddings = model.get_input_embeddings()(ids)

    def draft(t):
        state, rows = target.last_hidden_state[:, [t]], []
        shared = {kind: [each[:, :, : t + 1] for each in kv] for kind, kv in target.shared_kv_states.items()}
        for depth in range(DEPTH):
            output = assistant(
                inputs_embeds=torch.cat([embeddings[:, [t + 1 + depth]], state], dim=-1),
                position_ids=torch.tensor([[t + 1]]),
                shared_kv_states=shared,
            )
            state, row = output.last_hidden_state, output.logits[0, 0]
            if assistant.config.use_ordered_embeddings:
                row[row == row.min()] = -torch.inf  # the clusters that were not chosen share the lowest value
            rows.append(row)
        return torch.stack(rows)

    return torch.stack([draft(t) for t in POSITIONS], dim=1)


def _recorded(folder, name):
    target = _copy_in_fp32(RECORDED / "target", folder / "target")
    byte_tokenizer().save_pretrained(target)
    expected = load_file(RECORDED / f"{name}.safetensors")
    assert expected["tokens"].tolist() == TOKENS, "the tokens have changed: run tests/heads/record.py"
    return target, _copy_in_fp32(RECORDED / name, folder / "head"), expected["logits"]


def _copy_in_fp32(source, folder):
    """The files are in bf16 only to be small: the references computed in fp32."""
    folder.mkdir(parents=True)
    tensors = load_file(source / "model.safetensors")
    tensors |= {name: tensor.float() for name, tensor in tensors.items() if tensor.is_floating_point()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    return folder


_RECORDED_HEADS = [
    "eagle3-specforge",  # a smaller vocabulary, the target's embedding and the default taps
    "eagle3-specforge-taps",
    "eagle3-speculators",  # its own embedding, explicit taps and norm_before_residual
    "eagle3-speculators-norm-before-fc",  # also the whole vocabulary and the default taps
    "eagle3.1-speculators-qwen3",  # fc_norm and norm_output, and a layer with q and k norms
    "dflash",
    "dflash-sliding",  # also an embedding scale, an output multiplier and a softcap
    "dflash-speculators",  # a smaller vocabulary
]
# Each writes its checkpoints in a folder, and returns the target, the head and the logits at POSITIONS.
CASES: dict[str, Callable] = {
    "mtp-qwen3.5": partial(_qwen_mtp, family="qwen3.5"),
    "mtp-qwen3.5-moe": partial(_qwen_mtp, family="qwen3.5-moe"),
    "mtp-qwen3.5-moe-stacked": partial(_qwen_mtp, family="qwen3.5-moe", stacked_experts=True),
    "mtp-deepseek-v3": partial(_deepseek_style_mtp, family="deepseek-v3"),
    "mtp-glm4-moe": partial(_deepseek_style_mtp, family="glm4-moe"),
    **{name: partial(_recorded, name=name) for name in _RECORDED_HEADS},
    "gemma4-assistant": partial(
        _gemma4_assistant, centroids=False, num_kv_shared_layers=0, hidden_size_per_layer_input=0
    ),
    # The last two layers of this target have no keys or values of their own.
    "gemma4-assistant-centroids": partial(_gemma4_assistant, centroids=True),
}
