"""Which rank of a verifier this process is. Imports nothing heavy, so that ranks can start early."""

from collections.abc import Mapping
from dataclasses import dataclass

from paceline_engine.errors import ModelError

RENDEZVOUS_VARIABLE = "PACELINE_RANK_RENDEZVOUS"  # set only for the ranks that a verifier starts itself


@dataclass(frozen=True)
class ParallelConfig:
    """Ranks are numbered by pipeline stage, and within a stage by tensor-parallel rank."""

    tp_size: int = 1
    pp_size: int = 1
    rank: int = 0
    local_rank: int = 0
    local_ranks: int = 1  # on this host
    rendezvous: str = "env://"

    @property
    def ranks(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def pp_rank(self) -> int:
        return self.rank // self.tp_size

    @property
    def busy_local_ranks(self) -> int:
        """How many of this host's ranks compute at once: a stage's ranks do, but stages mostly take turns."""
        return min(self.tp_size, self.local_ranks)

    @property
    def last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1


SINGLE_RANK = ParallelConfig()


def config_from_environment(
    tp_size: int, pp_size: int, environment: Mapping[str, str]
) -> ParallelConfig | None:
    """From the variables that torchrun sets. None if there are none, and the ranks are yet to be started."""
    if tp_size * pp_size == 1:
        return SINGLE_RANK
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
    if ranks != tp_size * pp_size:
        raise ModelError(
            f"-tp {tp_size} -pp {pp_size} makes {tp_size * pp_size} ranks, but WORLD_SIZE is {ranks}"
        )
    if rank >= ranks:
        raise ModelError(f"RANK {rank} is not below WORLD_SIZE {ranks}")
    if not (rendezvous := environment.get(RENDEZVOUS_VARIABLE)):
        number("MASTER_PORT")
        if not environment.get("MASTER_ADDR"):
            raise ModelError("RANK is set, so MASTER_ADDR must name the host of rank 0")
    local_ranks = max(1, number("LOCAL_WORLD_SIZE", 1))
    local_rank = number("LOCAL_RANK", 0)
    return ParallelConfig(tp_size, pp_size, rank, local_rank, local_ranks, rendezvous or "env://")
