"""Takes the language model out of a multimodal model: its config, and its tensors.

Where transformers has a class for the language model alone, that class runs, and no tower is ever built.
Otherwise the wrapper's own class runs, without its towers.
"""

import copy
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    PreTrainedConfig,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from paceline_engine.errors import ModelError
from paceline_engine.loading.stored_types import Tensors
from paceline_engine.models.projections import MissingLayer

# These differ from a family only in giving a token three positions. For text the three are equal.
_SAME_ON_TEXT = {
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen2_5_omni_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}


def is_wrapper(config: PreTrainedConfig) -> bool:
    """A model's remote code is never taken apart."""
    return (
        config.model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
        and type(config).__module__.startswith("transformers.models.")
        and not config.is_encoder_decoder
        and config.get_text_config() is not config
    )


def language_config(wrapper: Any) -> Any:
    """The config of the class that runs: the language model's if it has a class, or else the wrapper's."""
    text = wrapper.get_text_config()
    if text.model_type in _SAME_ON_TEXT:
        text = _as_family(text, _SAME_ON_TEXT[text.model_type])
    elif type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING or _joins_experts(wrapper):
        return wrapper
    # Either config may say that the head is tied, and a wrapper's default is often wrong about it.
    # If it is wrong, the files have a head of their own, which transformers then keeps.
    text.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (wrapper, text))
    return text


def without_towers(config: PreTrainedConfig) -> Any:
    """The wrapper's class, changed to drop its towers as it is built, so that they need no weights."""
    original: Any = MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]

    def build(model: Any, config: PreTrainedConfig) -> None:
        original.__init__(model, config)
        _drop_towers(model)

    # transformers finds a class's rules for renaming tensors by its name and module.
    return type(original.__name__, (original,), {"__init__": build, "__module__": original.__module__})


def _drop_towers(model: Any) -> None:
    wanted = model.get_decoder(), model.get_output_embeddings()

    def prune(module: torch.nn.Module) -> None:
        module._parameters.clear()
        module._buffers.clear()
        for name, child in module.named_children():
            if not any(each in wanted for each in child.modules()):
                setattr(module, name, MissingLayer())
            elif child not in wanted:
                prune(child)

    if wanted[1] is None:
        raise ModelError(f"{model.config.model_type} has no language model with a head of its own")
    prune(model)
    kept = model.state_dict().keys()
    model.all_tied_weights_keys = {
        name: source for name, source in model.all_tied_weights_keys.items() if name in kept
    }


def unwrapped(wrapper: PreTrainedConfig, skeleton: Any, tensors: Tensors) -> Tensors:
    """The tensors under the names that `skeleton`, which is built from `language_config`, has for them."""
    if is_wrapper(skeleton.config):
        return _renamed(tensors, get_model_conversion_mapping(skeleton), skeleton.state_dict())
    tensors = _renamed(tensors, _rules(wrapper), {})
    names = {module: name for name, module in skeleton.named_modules()}
    body, head = f"{names[skeleton.base_model]}.", f"{names[skeleton.get_output_embeddings()]}."
    stored_body = _stored_prefix(skeleton, tensors, names[skeleton.get_input_embeddings()].removeprefix(body))
    # A model that also speaks has a second head. The language model's is the nearest one above it.
    heads = sorted({name[: name.index(head) + len(head)] for name in tensors if f".{head}" in f".{name}"})
    stored_head = max(
        heads, key=lambda each: (stored_body.startswith(each.removesuffix(head)), len(each)), default=head
    )
    own = Tensors()
    for name, tensor in tensors.items():
        if name.startswith(stored_head):
            own[head + name.removeprefix(stored_head)] = tensor
        elif name.startswith(stored_body):
            own[body + name.removeprefix(stored_body)] = tensor
    if wrapper.get_text_config().model_type == "qwen3_vl_moe_text":
        _transpose_experts(own, skeleton.config.hidden_size)
    return own


def _as_family(text: Any, model_type: str) -> Any:
    fields = copy.deepcopy(text.to_dict())
    del fields["model_type"]
    for key in ("mrope_section", "mrope_interleaved", "type"):
        fields["rope_parameters"].pop(key, None)
    if model_type == "qwen3_moe":
        fields["norm_topk_prob"] = True  # the wrapper's router always does it
    return AutoConfig.for_model(model_type, **fields)


def _rules(wrapper: PreTrainedConfig) -> list[Any]:
    """How transformers turns a wrapper's published tensors into its own. A class's rules come first."""
    keys = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES[wrapper.model_type], wrapper.model_type
    return next(filter(None, map(get_checkpoint_conversion_mapping, keys)), [])


def _joins_experts(wrapper: PreTrainedConfig) -> bool:
    """If so, the language model's own class does not know how its experts are stored."""
    converters = (rule for rule in _rules(wrapper) if isinstance(rule, WeightConverter))
    return any("experts" in target for rule in converters for target in rule.target_patterns)


def _renamed(tensors: Tensors, rules: list[Any], final_names: Tensors) -> Tensors:
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    return {
        name if name in final_names else rename_source_key(name, renamings, [])[0]: tensor
        for name, tensor in tensors.items()
    }


def _stored_prefix(skeleton: Any, tensors: Tensors, embedding: str) -> str:
    """Where the files have the language model. Of those places with an embedding, it has the most of it."""
    modules = {name for name, _ in skeleton.base_model.named_modules()}
    stored = {name.rpartition(".")[0] for name in tensors}
    prefixes = sorted(name.removesuffix(embedding) for name in stored if f".{name}".endswith(f".{embedding}"))
    if not prefixes:
        raise ModelError(f"its files have no language model: no tensor belongs to a module named {embedding}")
    return max(prefixes, key=lambda prefix: sum(prefix + name in stored for name in modules))


def _transpose_experts(tensors: Tensors, hidden_size: int) -> None:
    """Qwen3-VL is published with each expert as [inputs, outputs]."""
    for name in [name for name in tensors if name.endswith(".experts.gate_up_proj")]:
        down = name.replace("gate_up_proj", "down_proj")
        if down in tensors and (tensors[name].shape[2], tensors[down].shape[1]) != (hidden_size, hidden_size):
            tensors[name], tensors[down] = tensors[name].mT, tensors[down].mT
