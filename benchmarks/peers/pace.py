"""AMD PACE, with its default operators. It speculates only with a draft that was trained for it."""

from collections.abc import Callable

import torch
from pace.llm import KVCacheType, LLMModel, SamplingConfig

from benchmarks.peers.entrant import Setting
from benchmarks.peers.hugging_face import Stream


class Pace:
    def __init__(self, target: str, threads: int, cache: str) -> None:
        torch.set_num_threads(threads)
        self._model = LLMModel(target, kv_cache_type=KVCacheType(cache), disable_tqdm=True)

    def read(self, prompt: list[int]) -> None:
        """PACE has no prefill of its own to call, so it happens in `generate`."""
        self._prompt = torch.tensor([prompt])

    def generate(self, setting: Setting, limit: int, emit: Callable[[list[int]], None]) -> None:
        self._model.generate(
            self._prompt, SamplingConfig(max_new_tokens=limit, do_sample=False), Stream(emit)
        )
