import pytest

from paceline.internal.v1 import draft_pb2 as pb
from paceline_services.network.placement import compete

SMT = {"host": "a", "cpus": range(16), "cores": 8, "threads": 8}
QUOTA = {"host": "a", "cpus": range(64), "cores": 2, "threads": 2}


@pytest.mark.parametrize(
    ("ours", "theirs", "competing"),
    [
        (SMT, SMT, True),
        (SMT, SMT | {"cgroup": "another container"}, True),
        (SMT | {"threads": 6}, SMT | {"threads": 2}, False),
        (SMT, SMT | {"cpus": range(16, 32)}, False),
        (SMT, SMT | {"host": "b"}, False),
        (QUOTA, QUOTA, True),
        (QUOTA, QUOTA | {"cgroup": "another container"}, False),
        (SMT | {"gpu": "0"}, SMT | {"gpu": "0"}, True),
        (SMT | {"gpu": "0"}, SMT, False),
    ],
)
def test_services_compete_when_their_threads_outnumber_the_cores_that_they_share(ours, theirs, competing):
    assert compete(pb.Placement(**ours), pb.Placement(**theirs), cpus_per_core=2) == competing
