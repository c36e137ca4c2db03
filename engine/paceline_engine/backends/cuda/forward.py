"""A step on a GPU: one upload, a graph's replay for the layers, and then the head.

The head and the sampler stay outside the graphs. They are launched while the GPU is still busy with the
layers, so that costs no time, and their logits take only as much memory as the step has outputs.
"""

from collections.abc import Iterable
from functools import partial
from typing import Protocol

import torch

from paceline_engine.backends.cuda.graphs import Graphs, Launch, row_buckets
from paceline_engine.backends.cuda.kernels.hardware import gpu_of
from paceline_engine.backends.cuda.plans.attention import Tiling
from paceline_engine.backends.cuda.pool import DevicePool
from paceline_engine.backends.cuda.step import Step, StepLayout
from paceline_engine.backends.cuda.uploads import Uploads
from paceline_engine.backends.head_forward import HeadForward
from paceline_engine.backends.transformers_forward import TransformersForward
from paceline_engine.batch import Batch
from paceline_engine.cache.pool import KVPool
from paceline_engine.cache.specs import AttentionSpec
from paceline_engine.devices import make_current
from paceline_engine.parallel.config import ParallelConfig
from paceline_engine.settings import EngineSettings

# Room for a step's array. Its page tables fill it at some 30 million tokens; a larger step runs eagerly.
_STATIC_INTS = 1 << 20


class Model(Protocol):
    """One rank's share, in two parts."""

    hidden_dtype: torch.dtype  # between pipeline stages

    def layers(self, step: Step, pool: KVPool, hidden: torch.Tensor | None) -> torch.Tensor:
        """Every row's hidden state, then its taps. It must be safe to capture.

        On the last stage, the hidden state is the final norm's output.
        """

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        """The logits, in fp32."""


class CudaForward:
    def __init__(
        self,
        model: Model,
        reference: TransformersForward | HeadForward,
        uploads: Uploads,
        parallel: ParallelConfig,
        settings: EngineSettings,
    ) -> None:
        self.reference = reference  # the same weights, in torch's own operations
        self.cache_specs, self.weight_bytes = reference.cache_specs, reference.weight_bytes
        self.hidden_size, self.activations = reference.hidden_size, model.hidden_dtype
        self.tap_count = reference.tap_count
        self.buckets = row_buckets(settings.max_num_batched_tokens)
        self._model, self._uploads, self._parallel, self._settings = model, uploads, parallel, settings
        self._takes_hidden, self._result_size = bool(parallel.pp_rank), self.hidden_size
        self._layouts: dict[int, StepLayout] = {}
        self._replays: dict[int, Launch] = {}

    def attach(self, pool: KVPool) -> None:
        """Captures the graphs, which hold the pool's addresses."""
        self.bind(pool)
        if self._settings.enforce_eager:
            return
        graphs = Graphs()
        self._array = torch.zeros(_STATIC_INTS, dtype=torch.int32, device=pool.device)
        self._hidden = self._new_hidden(self.buckets[-1])
        for rows in reversed(self.buckets):  # the largest first, so that the others fit into its memory
            layout, hidden = self._layouts[rows], None if self._hidden is None else self._hidden[:rows]
            self._fill(self._uploads.stage(layout.pack(Batch([])))())
            launch = partial(self._model.layers, layout.view(self._array), pool, hidden)
            self._replays[rows] = graphs.capture(launch)

    def bind(self, pool: KVPool) -> None:
        """Uses this pool, without graphs."""
        assert isinstance(pool, DevicePool)
        self._pool, self._replays = pool, {}
        self._layouts = {rows: self._layout(rows, self._settings.max_num_seqs) for rows in self.buckets}

    def __call__(self, batch: Batch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        make_current(self._pool.device)
        count = len(batch.tokens)
        layout = self._layouts.get(next((rows for rows in self.buckets if rows >= count), count))
        if layout is None or len(batch.spans) > layout.spans:
            layout = self._layout(layout.rows if layout else count, len(batch.spans))
        staged, output_rows = self._uploads.stage(layout.pack(batch)), self._uploads.stage(batch.output_rows)
        array = staged()
        self._pool.apply_moves()
        if self._replays and layout is self._layouts.get(layout.rows) and len(array) <= _STATIC_INTS:
            self._fill(array, hidden)
            result = self._replays[layout.rows]()
        else:
            result = self._model.layers(layout.view(array), self._pool, self._new_hidden(layout.rows, hidden))
        result, *tapped = torch.split(result, self._result_size, dim=1)
        self.tapped = [each[:count].clone() for each in tapped]
        if not self._parallel.last_stage:
            return result[:count].clone()  # it may still be on its way to the next stage at the next replay
        return self._model.head(result.index_select(0, output_rows()))

    def run_padding(self, sizes: Iterable[int], most_outputs: int) -> None:
        """Runs steps of only padding, which compiles their kernels and touches no page or state."""
        for rows in sorted(set(sizes), reverse=True):  # torch reuses a block only for what is smaller
            layout = self._layout(rows, self._settings.max_num_seqs)
            step = layout.view(self._uploads.stage(layout.pack(Batch([])))())
            hidden = self._model.layers(step, self._pool, self._new_hidden(rows))
            if self._parallel.last_stage:
                self._model.head(hidden[:most_outputs, : self._result_size].contiguous())

    def _layout(self, rows: int, spans: int) -> StepLayout:
        pool = self._pool
        widest = max(self.reference.activations, pool.dtype, key=lambda dtype: dtype.itemsize)
        heads, gpu = self.reference.query_heads, gpu_of(pool.device)
        tilings = {
            layer: Tiling.of(heads[layer], spec, rows, widest, gpu, pool.slides(spec))
            for layer, spec in enumerate(self.cache_specs)
            if isinstance(spec, AttentionSpec)
        }
        return StepLayout(rows, min(rows, spans), tilings, recurrent=len(tilings) < len(self.cache_specs))

    def _fill(self, array: torch.Tensor, hidden: torch.Tensor | None = None) -> None:
        """Sets the graphs' inputs."""
        self._array[: len(array)].copy_(array)
        if self._hidden is not None and hidden is not None:
            self._hidden[: len(hidden)].copy_(hidden)

    def _new_hidden(self, rows: int, first: torch.Tensor | None = None) -> torch.Tensor | None:
        """The input of a draft head, or of a pipeline stage after the first, padded with zeros."""
        if not self._takes_hidden:
            return None
        hidden = torch.zeros(rows, self.hidden_size, dtype=self.activations, device=self._pool.device)
        if first is not None:
            hidden[: len(first)].copy_(first)
        return hidden
