"""Rewrites tests/heads/recorded with checkpoints and logits from SpecForge, speculators and dflash.

They need an older transformers than the tests use, so they get an environment of their own:

    python -m venv build/references && . build/references/bin/activate
    pip install torch==2.13.0 triton transformers==5.19.0 datasets==5.1.0 loguru openai pydantic-settings
    pip install --no-deps specforge==0.2.0 speculators==0.9.0 hs-connectors==0.9.0 dflash==0.1.0
    python -m tests.heads.record

Weights are stored in bf16. The logits are computed in fp32, from the stored files.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import dflash.model
import torch
from safetensors.torch import load_file, save_file
from specforge.algorithms.eagle3.model import OnlineEagle3Model
from specforge.algorithms.model_providers import resolve_eagle_capture_layers
from specforge.export.to_sglang import export_to_sglang
from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import LlamaConfig, Qwen3Config

from tests.heads.cases import DEPTH, POSITIONS, RECORDED, TOKENS, random_weight
from tests.tiny import byte_tokenizer, reference_model, save_tiny

TARGET = "target"  # relative, because speculators writes it into a head's config
TARGET_LAYERS = 8  # the fewest for which EAGLE-3's default taps differ
VOCAB, DRAFT_VOCAB, MASK_TOKEN = len(byte_tokenizer()), 96, 280
IDS = torch.tensor([TOKENS])
# The rotary base and the number of heads are not the target's, so that using the target's fails.
LAYER = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}


def save_target():
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_tiny(TARGET, "qwen3", dtype=torch.bfloat16, num_hidden_layers=TARGET_LAYERS, **shape)


def target_states(layers, ids=IDS):
    """The inputs of these layers of the target, joined."""
    states = reference_model(TARGET)(ids, output_hidden_states=True).hidden_states
    return torch.cat([states[layer] for layer in layers], dim=-1)


def randomized(head):
    for parameter in head.parameters():
        parameter.copy_(random_weight(*parameter.shape))
    if getattr(head, "d2t", None) is not None:
        kept = torch.randperm(VOCAB)[: len(head.d2t)].sort().values
        head.d2t.copy_(kept - torch.arange(len(kept)))
        head.t2d.copy_(torch.isin(torch.arange(VOCAB), kept))
    return head.to(torch.bfloat16)


def over_target_vocabulary(logits, head):
    if head.t2d is None:
        return logits
    spread = torch.full((*logits.shape[:-1], VOCAB), -torch.inf)
    spread[..., head.t2d] = logits
    return spread


def outputs_of(module):
    """A list that gains the module's output at each call."""
    outputs = []
    module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    return outputs


def specforge_eagle3(name, **fields):
    config = LlamaConfig(**LAYER, num_hidden_layers=1, draft_vocab_size=DRAFT_VOCAB, **fields)
    config.architectures = ["LlamaForCausalLMEagle3"]
    weights = randomized(LlamaForCausalLMEagle3(config)).state_dict()
    with tempfile.TemporaryDirectory() as run:
        torch.save({"strategy": "eagle3", "draft_state_dict": weights}, Path(run) / "training_state.pt")
        config.save_pretrained(run)
        export_to_sglang(run, f"{run}/config.json", name)

    head = LlamaForCausalLMEagle3(LlamaConfig.from_pretrained(name)).float().eval()
    missing, _ = head.load_state_dict(load_file(f"{name}/model.safetensors"), strict=False)
    assert missing == ["embed_tokens.weight"]
    head.load_embedding(TARGET)
    no_override = SimpleNamespace(model=SimpleNamespace(aux_hidden_state_layer_ids=None))
    layers = resolve_eagle_capture_layers(no_override, head.config, reference_model(TARGET).config)
    # SpecForge has SGLang capture the outputs of these layers, which are the inputs of the next ones.
    states = target_states([layer + 1 for layer in layers])[:, :-1]

    trainer, steps, length = OnlineEagle3Model(head, length=DEPTH), outputs_of(head.lm_head), len(TOKENS) - 1
    with mock.patch.object(trainer, "_acc_and_loss", return_value=[None] * 7):  # the loss needs a GPU
        trainer(IDS[:, 1:], None, torch.zeros(1, length, VOCAB), torch.ones(1, length, 1), states)
    return over_target_vocabulary(torch.cat(steps)[:, POSITIONS], head)


def saved_by_speculators(name, model_class, config_class, layer, **fields):
    algorithm = config_class.model_fields["speculators_model_type"].default
    about = SpeculatorsConfig(
        algorithm=algorithm,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=fields.get("block_size", 4) - 1)],
        default_proposal_method="greedy",
        verifier=VerifierConfig.from_pretrained(TARGET),
    )
    config = config_class(transformer_layer_config=layer, speculators_config=about, **fields)
    randomized(model_class(config)).save_pretrained(name)

    config = config_class.from_pretrained(name)
    config.transformer_layer_config._attn_implementation = "eager"
    return model_class.from_pretrained(name, config=config, dtype=torch.float32).eval()


def speculators_eagle3(name, layer_class=LlamaConfig, **fields):
    layer = layer_class(**LAYER, num_hidden_layers=1)
    head = saved_by_speculators(name, Eagle3DraftModel, Eagle3SpeculatorConfig, layer, **fields)
    steps, ids = outputs_of(head.lm_head), IDS[:, 1:]
    head(target_states(head.target_layer_ids)[:, :-1], ids, torch.zeros_like(ids), ttt_steps=DEPTH)
    return over_target_vocabulary(torch.cat(steps)[:, POSITIONS], head)


def speculators_dflash(name, **fields):
    layer = Qwen3Config(**LAYER, num_hidden_layers=2)
    head = saved_by_speculators(name, DFlashDraftModel, DFlashSpeculatorConfig, layer, **fields)
    # Anchors are drawn from the loss mask, and need a block's length of tokens after them.
    ids = torch.tensor([TOKENS + [0] * head.block_size])
    anchors = torch.zeros_like(ids)
    anchors[0, [t + 1 for t in POSITIONS]] = 1
    states, last = target_states(head.target_layer_ids, ids), target_states([TARGET_LAYERS], ids)
    _, logits, *_ = head._backbone_forward(
        states, ids, anchors, last, torch.zeros_like(ids), max_anchors=len(POSITIONS)
    )
    blocks = logits.view(len(POSITIONS), head.block_size, -1)
    return over_target_vocabulary(blocks[:, 1 : 1 + DEPTH].transpose(0, 1), head)


def zlab_dflash(name, **fields):
    config = Qwen3Config(**LAYER, num_hidden_layers=2, num_target_layers=TARGET_LAYERS, **fields)
    randomized(dflash.model.DFlashDraftModel(config)).save_pretrained(name)
    head = dflash.model.DFlashDraftModel.from_pretrained(name, dtype=torch.float32).eval()
    target, compute_logits = reference_model(TARGET), head.compute_logits

    def first_block(t):
        """Generates from tokens 0 to t, with token t + 1 in place of the target's first sample."""
        with (
            mock.patch.object(dflash.model, "sample", return_value=IDS[:, t + 1 : t + 2]),
            mock.patch.object(head, "compute_logits", wraps=compute_logits) as calls,
        ):
            dflash.model.dflash_generate(head, target, IDS[:, : t + 1], head.block_size, None)
        return compute_logits(*calls.call_args_list[0].args)[0, :DEPTH]

    return torch.stack([first_block(t) for t in POSITIONS], dim=1)


HEADS = {
    "eagle3-specforge": (specforge_eagle3, {}),
    "eagle3-specforge-taps": (
        specforge_eagle3,
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}},
    ),
    "eagle3-speculators": (
        speculators_eagle3,
        {
            "draft_vocab_size": DRAFT_VOCAB,
            "eagle_aux_hidden_state_layer_ids": [1, 3, 6],
            "norm_before_residual": True,
        },
    ),
    "eagle3-speculators-norm-before-fc": (
        speculators_eagle3,
        {"draft_vocab_size": VOCAB, "norm_before_fc": True},
    ),
    "eagle3.1-speculators-qwen3": (
        speculators_eagle3,
        {
            "layer_class": Qwen3Config,
            "draft_vocab_size": DRAFT_VOCAB,
            "eagle_aux_hidden_state_layer_ids": [1, 4, 7],
            "fc_norm": True,
            "norm_output": True,
        },
    ),
    "dflash": (
        zlab_dflash,
        {"block_size": 6, "dflash_config": {"mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 3, 6]}},
    ),
    "dflash-sliding": (
        zlab_dflash,
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "use_sliding_window": True,
            "sliding_window": 8,
            "dflash_config": {
                "block_size": 4,
                "mask_token_id": MASK_TOKEN,
                "target_layer_ids": [2, 5],
                "input_embedding_scale": 3.0,
                "output_multiplier": 1.5,
                "final_logit_softcapping": 4.0,
            },
        },
    ),
    "dflash-speculators": (
        speculators_dflash,
        {
            "draft_vocab_size": DRAFT_VOCAB,
            "block_size": 5,
            "mask_token_id": MASK_TOKEN,
            "aux_hidden_state_layer_ids": [1, 3, 6],
        },
    ),
}


def main():
    shutil.rmtree(RECORDED, ignore_errors=True)
    RECORDED.mkdir()
    with contextlib.chdir(RECORDED), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        save_target()
        for name, (record, fields) in HEADS.items():
            torch.manual_seed(1)
            logits = record(name, **fields).contiguous()
            save_file({"tokens": IDS[0], "logits": logits}, f"{name}.safetensors")
    # Drops the tokenizer, and the source file that speculators saves beside a config.
    for path in RECORDED.glob("*/*"):
        if path.name not in ("config.json", "model.safetensors"):
            path.unlink()


if __name__ == "__main__":
    main()
