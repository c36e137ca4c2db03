"""llama.cpp, driven through llama-cpp-python's C bindings.

The package's own `draft_model` option takes no draft model, and computes logits for every prompt token.
This loop asks only for the logits that it needs, as llama.cpp's server does.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from numpy.typing import NDArray

from benchmarks.peers.entrant import CONTEXT, Setting


class Model:
    def __init__(self, file: Path, threads: int, flash: bool) -> None:
        self._llama = llama_cpp.Llama(
            str(file),
            n_ctx=CONTEXT,
            n_batch=CONTEXT,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            verbose=False,
        )
        self._batch = llama_cpp.llama_batch_init(CONTEXT, 0, 1)
        self.cached = 0

    def keep(self, count: int) -> None:
        self.cached = min(self.cached, count)
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._llama.ctx), 0, self.cached, -1)

    def run(self, tokens: Sequence[int], outputs: int = 1) -> NDArray[np.float32]:
        """The logits after the last `outputs` tokens, valid until the next call."""
        batch = self._batch
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index] = token, self.cached + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = index >= len(tokens) - outputs
        if status := llama_cpp.llama_decode(self._llama.ctx, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self.cached += len(tokens)
        return np.ctypeslib.as_array(
            llama_cpp.llama_get_logits(self._llama.ctx), (outputs, self._llama.n_vocab())
        )


class LlamaCpp:
    def __init__(self, target: Path, draft: Path, end: int, threads: int, flash: bool) -> None:
        self._target, self._draft = Model(target, threads, flash), Model(draft, threads, flash)
        self._end = end

    def read(self, prompt: list[int]) -> None:
        self._target.keep(0)
        self._prompt, self._first = prompt, int(self._target.run(prompt).argmax())

    def generate(self, setting: Setting, limit: int, emit: Callable[[list[int]], None]) -> None:
        tokens, stop = [*self._prompt, self._first], len(self._prompt) + limit
        self._draft.keep(0)
        emit([self._first])
        while tokens[-1] != self._end and len(tokens) < stop:
            for model in (self._target, self._draft):
                model.keep(len(tokens) - 1)
            guesses = self._guess(tokens, setting, min(setting.length, stop - len(tokens) - 1))
            chosen = self._target.run([tokens[-1], *guesses], 1 + len(guesses)).argmax(axis=1).tolist()
            agreed = 0
            while agreed < len(guesses) and guesses[agreed] == chosen[agreed] != self._end:
                agreed += 1
            tokens += chosen[: agreed + 1]
            emit(chosen[: agreed + 1])

    def _guess(self, tokens: list[int], setting: Setting, most: int) -> list[int]:
        if setting.mode == "lookup" and most:
            return LlamaPromptLookupDecoding(setting.match, most)(np.array(tokens, np.intc)).tolist()
        guesses: list[int] = []
        while len(guesses) < most:
            logits = self._draft.run(guesses[-1:] or tokens[self._draft.cached :])[0]
            guesses.append(int(logits.argmax()))
            # The unsure guess is still verified: its draft step has been paid for.
            if setting.confidence and setting.confidence * np.exp(logits - logits[guesses[-1]]).sum() > 1:
                break
        return guesses
