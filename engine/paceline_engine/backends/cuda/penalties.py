"""Logit biases and penalties, as tables for the device. Only the tokens that they can change are listed."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from paceline_engine.backends.cuda.kernels.logits import penalise
from paceline_engine.backends.cuda.uploads import Uploads
from paceline_engine.sampling.processors import LogitsProcessors
from paceline_engine.sampling.samples import SampleRequest

_TOKEN, _BIAS, _IN_PROMPT, _COUNT = range(4)  # an entry's columns


class _Entries:
    """One output's entries. They are kept between steps, so that a step counts only its new tokens."""

    def __init__(self, processors: LogitsProcessors) -> None:
        biases = processors.penalties.logit_bias
        prompt = processors.prompt_tokens.tolist()
        self._places = {token: place for place, token in enumerate(dict.fromkeys([*prompt, *biases]))}
        self._table = _blank(list(self._places))
        self._table[: len(prompt), _IN_PROMPT] = 1
        self._table.view(np.float32)[[self._places[token] for token in biases], _BIAS] = [*biases.values()]
        self._counted = 0

    def update(self, output: Sequence[int]) -> None:
        for token in output[self._counted :]:
            place = self._places.setdefault(token, len(self._places))
            if place == len(self._table):
                self._table = np.pad(self._table, ((0, max(64, place)), (0, 0)))
            self._table[place, _TOKEN] = token
            self._table[place, _COUNT] += 1
        self._counted = len(output)

    def covering(self, paths: Sequence[Sequence[int]]) -> list[NDArray[np.int32]]:
        """The entries, and blank ones for the paths' tokens that have none."""
        drafted = {token for path in paths for token in path if token not in self._places}
        return [self._table[: len(self._places)], _blank(list(drafted))]


def _blank(tokens: Sequence[int]) -> NDArray[np.int32]:
    table = np.zeros((len(tokens), 4), np.int32)
    table[:, _TOKEN] = tokens
    return table


class Penaliser:
    def __init__(self, uploads: Uploads) -> None:
        self._uploads = uploads
        self._entries: WeakKeyDictionary[LogitsProcessors, _Entries] = WeakKeyDictionary()

    def stage(self, spans: Sequence[tuple[SampleRequest, range]]) -> Callable[[torch.Tensor], torch.Tensor]:
        """Returns a function from the logits to penalised copies of the spans' sampled rows, in order."""
        rows: list[int] = []
        ranges: list[tuple[int, int, int, int]] = []
        strengths: list[tuple[float, float, float]] = []
        tables: list[NDArray[np.int32]] = []
        paths = [0]  # never read; it keeps the array from being empty
        end = most = 0
        for request, own in spans:
            how, parts = request.processors.penalties, self._entries_of(request)
            start, end = end, end + sum(map(len, parts))
            most = max(most, end - start)
            tables += parts
            rows += own[len(own) - len(request.paths) :]
            for path in request.paths:
                ranges.append((start, end, len(paths), len(paths) + len(path)))
                strengths.append((how.repetition_penalty, how.presence_penalty, how.frequency_penalty))
                paths += path
        stage = self._uploads.stage
        on_rows, on_ranges, on_paths = (stage(np.array(each, np.int32)) for each in (rows, ranges, paths))
        on_strengths, on_entries = stage(np.array(strengths, np.float64)), stage(np.concatenate(tables))
        return lambda logits: penalise(
            logits, on_rows(), on_ranges(), on_strengths(), on_entries(), on_paths(), most
        )

    def _entries_of(self, request: SampleRequest) -> list[NDArray[np.int32]]:
        processors = request.processors
        if (entries := self._entries.get(processors)) is None:
            entries = self._entries[processors] = _Entries(processors)
        if not processors.penalties.on_repeats:
            return entries.covering(())
        entries.update(processors.output)
        return entries.covering(request.paths)
