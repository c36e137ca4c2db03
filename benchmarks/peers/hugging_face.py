"""transformers, through `generate`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.generation import BaseStreamer

from benchmarks.peers.entrant import Setting

_NARROW_ROWS = 24  # widening a weight has a cost of its own


class Stream(BaseStreamer):
    def __init__(self, emit: Callable[[list[int]], None]) -> None:
        self._emit, self._past_prompt = emit, False

    def put(self, value: torch.Tensor) -> None:
        if self._past_prompt:
            self._emit(value.flatten().tolist())
        self._past_prompt = True

    def end(self) -> None:
        """`generate` is about to return."""


def widening_linear(layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    """Without bf16 instructions, torch decodes fastest in 16 bits, and prefills four times as fast in 32."""
    if x.shape[-2] <= _NARROW_ROWS:
        return F.linear(x, layer.weight, layer.bias)
    bias = None if layer.bias is None else layer.bias.float()
    return F.linear(x.float(), layer.weight.float(), bias).to(x.dtype)


class Transformers:
    def __init__(self, target: str, draft: str, threads: int, dtype: str) -> None:
        torch.set_num_threads(threads)
        if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            torch.nn.Linear.forward = widening_linear
        self._target, self._draft = (
            AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for name in (target, draft)
        )
        self._target.register_forward_pre_hook(self._skip_cached, with_kwargs=True)

    def _skip_cached(self, _: object, __: object, inputs: dict[str, Any]) -> None:
        """With drafts, `generate` starts by passing the whole prompt, whatever the cache holds."""
        if "position_ids" in inputs:
            new = inputs["position_ids"][0] >= self._cache.get_seq_length()
            inputs.update({name: inputs[name][:, new] for name in ("input_ids", "position_ids")})

    @torch.inference_mode()
    def read(self, prompt: list[int]) -> None:
        """All but the last token, which `generate` needs to start from."""
        self._prompt, self._cache = torch.tensor([prompt]), DynamicCache(config=self._target.config)
        self._target(self._prompt[:, :-1], cache=self._cache, logits_to_keep=1)

    @torch.inference_mode()
    def generate(self, setting: Setting, limit: int, emit: Callable[[list[int]], None]) -> None:
        options: dict[str, object] = {}
        if setting.mode == "lookup":
            options = {"prompt_lookup_num_tokens": setting.length, "max_matching_ngram_size": setting.match}
        elif setting.mode == "draft":
            options = {"assistant_model": self._draft}
            self._draft.generation_config.update(
                num_assistant_tokens=setting.length, assistant_confidence_threshold=setting.confidence
            )
        if answered := self._cache.get_seq_length() - (self._prompt.shape[1] - 1):
            self._cache.crop(-answered)
        self._target.generate(
            self._prompt,
            attention_mask=torch.ones_like(self._prompt),
            cache=self._cache,
            do_sample=False,
            max_new_tokens=limit,
            streamer=Stream(emit),
            **options,
        )
