"""How a process's file descriptors are divided among its ports."""

import resource
from contextlib import suppress

# The fraction of the descriptors that each port's connections may take. Together they leave 3/16 for the
# links to other services and for files. A service without an HTTP port gives that share to gRPC.
HTTP_SHARE = 1 / 2
GRPC_SHARE = 1 / 4
HEALTH_SHARE = 1 / 32
METRICS_SHARE = 1 / 32

_WANTED = 65_536


def raise_descriptor_limit() -> None:
    """Each connection takes a descriptor, and a shell's usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def descriptors_for(share: float) -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(4, int(share * (_WANTED if soft == resource.RLIM_INFINITY else soft)))
