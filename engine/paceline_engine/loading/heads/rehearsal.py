"""Runs a draft head at every size before it serves, which compiles its kernels and measures its memory."""

import torch

from paceline_engine.batch import Span, StepOutput
from paceline_engine.cache.pages import PAGE_SIZE, pages_for
from paceline_engine.devices import PeakMemory
from paceline_engine.head_runner import MOST_LEAVES, Context, HeadRunner
from paceline_engine.sampling.processors import LogitsProcessors, Penalties
from paceline_engine.sampling.sampler import Sampling
from paceline_engine.sampling.samples import SampleRequest
from paceline_engine.settings import EngineSettings


def rehearse_head(head: HeadRunner, kv_dtype: torch.dtype, settings: EngineSettings) -> int:
    """Returns the bytes that its steps need.

    Its graphs and spare pages are not among them. They stay until the next `attach`, and so count as taken.
    """
    head.attach(1, kv_dtype, settings.max_num_seqs)
    backend, memory = head.backend, PeakMemory(head.backend.device)
    # Each sequence may have a page of rows that the head has not read, and then a step adds to them.
    unread = PAGE_SIZE * settings.max_num_seqs + settings.max_num_batched_tokens
    width = len(backend.taps) * backend.modules.hidden_size
    taps = torch.zeros(unread, width, device=backend.device)  # a pipeline's are in fp32
    for rows in _halvings(unread):
        head.store([Context(0, taps[:rows], [0] * rows, [0] * pages_for(rows))])
    _step(head, max(PAGE_SIZE, 2 * head.head.block_size - 1))
    _score(head, head.most_sequences * max(MOST_LEAVES, head.head.block_size - 1))
    return memory.growth()


def _step(head: HeadRunner, rows: int) -> None:
    """The largest, with this many rows for each sequence. It may fit no graph."""
    spans = [Span([0] * rows, 0, [0] * pages_for(rows))] * head.most_sequences
    head.run(spans, _zeros(head, rows * len(spans), head.head.state_size))


def _score(head: HeadRunner, most_rows: int) -> None:
    processors = LogitsProcessors(Penalties(presence_penalty=1.0), (), ())
    request = SampleRequest(Sampling(1.0, top_p=0.5), processors, 0, [()])
    inputs, sizes = _zeros(head, most_rows, head.head.logit_inputs), head.vocabulary_sizes
    for rows in _halvings(most_rows):
        logits = head.logits(inputs[:rows], sizes[-1]).clone()  # penalties make such a copy
    for size in sizes:  # the sampler's kernels depend on the width
        head.backend.sampler([request], [range(1)])(StepOutput(logits[:, :size], [range(1)]))


def _zeros(head: HeadRunner, rows: int, width: int) -> torch.Tensor:
    return torch.zeros(rows, width, dtype=head.modules.activations, device=head.backend.device)


def _halvings(rows: int) -> list[int]:
    """One size for each power of two, by which products choose their kernel. The largest comes first."""
    return [-(-rows >> shift) for shift in range((rows - 1).bit_length() + 1)]
