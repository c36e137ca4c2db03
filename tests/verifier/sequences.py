"""Sequences without a model."""

from paceline_engine.cache.pages import PageAllocator, PageTable
from paceline_verifier.outputs.processor import OutputProcessor
from paceline_verifier.request import Request
from paceline_verifier.sequence import Sequence


def sequence_of(prompt, allocator=None, max_tokens=100, **options):
    request = Request(prompt=tuple(prompt), max_tokens=max_tokens, **options)
    output = OutputProcessor(request, lambda tokens: "x" * len(tokens))
    return Sequence(request, PageTable(allocator or PageAllocator(1)), output)
