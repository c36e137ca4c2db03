"""Which rank of a verifier this process is. Imports nothing heavy, so that ranks can start early."""

from collections.abc import Mapping
from dataclasses import dataclass

from paceline_engine.errors import ModelError

RENDEZVOUS_VARIABLE = "PACELINE_RANK_RENDEZVOUS"  # set only for the ranks that a verifier starts itself


@dataclass(frozen=True)
class Place:
    """Ranks count through the shards of the first stage, then those of the second, and so on."""

    shards: int = 1
    stages: int = 1
    rank: int = 0
    local_rank: int = 0
    local_ranks: int = 1  # on this host
    rendezvous: str = "env://"

    @property
    def ranks(self) -> int:
        return self.shards * self.stages

    @property
    def shard(self) -> int:
        return self.rank % self.shards

    @property
    def stage(self) -> int:
        return self.rank // self.shards

    @property
    def last_stage(self) -> bool:
        return self.stage == self.stages - 1


ALONE = Place()


def given_place(shards: int, stages: int, environment: Mapping[str, str]) -> Place | None:
    """From the variables that torchrun sets. None if there are none, and the ranks are yet to be started."""
    if shards * stages == 1:
        return ALONE
    # Clusters' job runners set these variables for a job of one process too.
    if "RANK" not in environment or environment.get("WORLD_SIZE") == "1":
        return None

    def number(name: str, default: int | None = None) -> int:
        text = environment.get(name, str(default))
        if not text.isdecimal():
            raise ModelError(
                f"RANK is set, so {name} must be a whole number; it is {environment.get(name)!r}"
            )
        return int(text)

    rank, ranks = number("RANK"), number("WORLD_SIZE")
    if ranks != shards * stages:
        raise ModelError(
            f"-tp {shards} -pp {stages} makes {shards * stages} ranks, but WORLD_SIZE is {ranks}"
        )
    if rank >= ranks:
        raise ModelError(f"RANK {rank} is not below WORLD_SIZE {ranks}")
    if not (rendezvous := environment.get(RENDEZVOUS_VARIABLE)):
        number("MASTER_PORT")
        if not environment.get("MASTER_ADDR"):
            raise ModelError("RANK is set, so MASTER_ADDR must name the host of rank 0")
    local_ranks = max(1, number("LOCAL_WORLD_SIZE", 1))
    return Place(shards, stages, rank, number("LOCAL_RANK", 0), local_ranks, rendezvous or "env://")
