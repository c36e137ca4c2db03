"""From a verified tree to tokens, which are the target's own under either rule."""

from collections.abc import Iterator

from paceline_engine.drafting import rejection
from paceline_engine.sampling.sampler import UnusableLogits
from paceline_engine.sampling.samples import Samples
from paceline_engine.tree import ROOT, Tree
from paceline_verifier.request import Request
from paceline_verifier.speculation.draft import Draft


def accept(request: Request, samples: Samples, draft: Draft) -> Iterator[tuple[int, int | None]]:
    """Yields each token with its node, which is None for the last.

    Row 0 follows the committed tokens, and row 1 + node follows that node. A row is read only after the
    tokens before it have been yielded, so the caller can fetch its grammar mask in between.
    """
    if request.rejection:
        return rejection.accept(samples, draft.tree, draft.drawn_from)
    return coupled(samples, draft.tree)


def coupled(samples: Samples, tree: Tree) -> Iterator[tuple[int, int | None]]:
    """Samples as plain decoding would, and goes on while the tree has guessed the result."""
    node: int | None = ROOT
    while node is not None:
        best = samples.top(1 + node)
        if not best:
            raise UnusableLogits
        token = best[0][0]
        node = tree.child(node, token)
        yield token, node
