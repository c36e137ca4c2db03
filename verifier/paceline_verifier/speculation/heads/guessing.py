"""A request's options, as a draft head applies them to its guesses."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from paceline_engine.sampling.processors import LogitsProcessors


class _MaskedAtRoot(LogitsProcessors):
    """Only the root has a mask. A deeper row that asked for one would lose its penalties too."""

    def __init__(self, original: LogitsProcessors) -> None:
        vars(self).update(vars(original))

    def allowed(self, path: Sequence[int], size: int) -> NDArray[np.bool_] | None:
        return None if path else super().allowed(path, size)


def for_guessing(processors: LogitsProcessors) -> LogitsProcessors:
    """It shares their state."""
    return _MaskedAtRoot(processors) if processors.grammar else processors
