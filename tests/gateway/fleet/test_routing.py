import grpc
import pytest

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.fleet.routing import Replica, choose_replica, prefix_key, resolve_model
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


def chat(*turns, salt=""):
    roles = ["user", "assistant"] * len(turns)
    messages = [pb.ChatMessage(role=role, content=turn) for role, turn in zip(roles, turns, strict=False)]
    return pb.GenerateStreamRequest(chat=pb.Chat(messages=messages), cache_salt=salt)


def test_the_turns_of_a_chat_have_one_prefix_and_other_chats_and_tenants_another():
    first = prefix_key(chat("hello"))
    assert first == prefix_key(chat("hello", "hi", "and now?"))
    assert len({first, prefix_key(chat("goodbye")), prefix_key(chat("hello", salt="other"))}) == 3


def test_prompts_that_start_alike_have_one_prefix_and_a_short_one_has_none():
    def keys(endings):
        return {prefix_key(pb.GenerateStreamRequest(prompt="a" * 300 + ending)) for ending in endings} | {
            prefix_key(pb.GenerateStreamRequest(tokens=pb.TokenIds(ids=[7] * 100 + [ord(ending)])))
            for ending in endings
        }

    assert keys("x") == keys("xyz")
    assert b"" not in keys("x")
    assert prefix_key(pb.GenerateStreamRequest(prompt="short")) == b""


def test_a_prefix_stays_with_its_replica_until_that_is_overloaded():
    def chosen(prefix, **loads):
        return choose_replica("m", [replica(name, load=loads.get(name, 0)) for name in "abc"], prefix=prefix)

    favourites = {bytes([byte]): chosen(bytes([byte])).address for byte in range(30)}
    assert set(favourites.values()) == set("abc")
    for prefix, favourite in favourites.items():
        assert chosen(prefix, **{favourite: 2}).address == favourite
        assert chosen(prefix, **{favourite: 3}).address != favourite


def test_a_new_replica_takes_prefixes_and_moves_none_between_the_others():
    def homes(names):
        replicas = [replica(name) for name in names]
        return [choose_replica("m", replicas, prefix=bytes([byte])).address for byte in range(60)]

    assert {after for before, after in zip(homes("ab"), homes("abc"), strict=True) if before != after} == {
        "c"
    }
