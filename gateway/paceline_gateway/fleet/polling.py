"""How often a gateway asks a verifier for its status."""

import random

# Over all verifiers together. benchmarks/fleet.py measures the CPU cost.
_MAX_POLLS_PER_SECOND = 200


def poll_pause(interval: float, verifiers: int) -> float:
    """`interval`, unless the fleet is so large that polls would crowd out requests."""
    stretched = verifiers / _MAX_POLLS_PER_SECOND
    # Links that start together would otherwise poll in bursts.
    return interval if stretched <= interval else stretched * random.uniform(0.5, 1.5)
