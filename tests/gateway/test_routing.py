import grpc
import pytest

from paceline_gateway.routing import Replica, choose_replica, resolve_model
from paceline_services.errors import RequestError


def replica(address, model="m", ready=True, load=0, last_used=0.0):
    return Replica(address=address, model=model, ready=ready, load=load, last_used=last_used)


def test_the_least_loaded_ready_replica_of_the_model_is_chosen():
    replicas = [
        replica("busy", load=5),
        replica("down", ready=False),
        replica("other", model="n"),
        replica("best", load=2, last_used=9.0),
    ]
    assert choose_replica("m", replicas).address == "best"
    assert choose_replica("m", replicas, tried={"best"}).address == "busy"
    assert choose_replica("m", replicas, tried={"best", "busy"}) is None


def test_equally_loaded_replicas_take_turns():
    assert choose_replica("m", [replica("a", last_used=2.0), replica("b", last_used=1.0)]).address == "b"


def test_an_empty_model_means_the_only_one():
    assert resolve_model("", [replica("a"), replica("b"), replica("silent", model="", ready=False)]) == "m"


def test_a_model_whose_replicas_are_down_is_still_known():
    assert resolve_model("m", [replica("a", ready=False), replica("b", model="n")]) == "m"


@pytest.mark.parametrize(
    ("requested", "status"), [("", grpc.StatusCode.INVALID_ARGUMENT), ("x", grpc.StatusCode.NOT_FOUND)]
)
def test_a_missing_or_unknown_model_is_told_the_served_ones(requested, status):
    with pytest.raises(RequestError, match="m, n") as raised:
        resolve_model(requested, [replica("a", model="n"), replica("b")])
    assert (raised.value.status, raised.value.field) == (status, "model")


def test_no_model_is_unknown_before_any_verifier_has_answered():
    with pytest.raises(RequestError) as raised:
        resolve_model("m", [replica("silent", model="", ready=False)])
    assert raised.value.status == grpc.StatusCode.UNAVAILABLE
