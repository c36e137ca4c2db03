"""What a draft session is working towards: which leaves it grows, and which tree it then proposes."""

import time
from dataclasses import dataclass, field
from typing import ClassVar

from paceline_engine.drafting import growth
from paceline_engine.drafting.growth import Limits, Node
from paceline_engine.sampling.samples import Samples
from paceline_engine.tree import MAX_TREE_NODES, Distribution, Tree


@dataclass
class Goal:
    """The most valuable tree within the limits."""

    awaited: ClassVar[bool] = True  # whether the target's next step waits for the tree
    reuses_nodes: ClassVar[bool] = True  # those run in an earlier round, or before their parent

    limits: Limits
    max_catch_up: int = 0  # the most tokens of context to prefill; 0 for all
    compute_seconds: float = field(default=0.0, init=False)

    def leaves(self, root: Node, width: int) -> list[Node]:
        """Those to run next, if any. `width` leaves cost no more to run than one."""
        return growth.leaves_to_grow(root, self.limits, width)

    def branch(self, node: Node, samples: Samples, row: int) -> None:
        """Gives children to a node that has been run."""
        node.children = [Node(token, probability, node) for token, probability in samples.top(row)]

    def proposal(self, root: Node) -> tuple[Tree, list[Distribution]]:
        """With the distributions that the tree was drawn from, if it was drawn."""
        best = [ranked.node for ranked in growth.best_nodes(root, self.limits)]
        # The first guess is sent however poor it is, so that the verifier can measure the draft's acceptance.
        return growth.as_tree(best or (root.children or [])[:1]), []


@dataclass(kw_only=True)
class AheadGoal(Goal):
    """Trees under the likeliest outcomes of the step that the target is running now."""

    awaited = False

    verifying: Tree
    deadline: float  # on time.monotonic's clock

    def leaves(self, root: Node, width: int) -> list[Node]:
        if time.monotonic() >= self.deadline:
            return []
        return growth.leaves_to_grow_ahead(root, self.verifying, self.limits, width)

    def proposal(self, root: Node) -> tuple[Tree, list[Distribution]]:
        return growth.as_tree(growth.breadth_first(root)[:MAX_TREE_NODES]), []
