import pytest

from paceline_services.network.addresses import join_address, local_address, split_address


@pytest.mark.parametrize(("address", "parts"), [("pool:1", ("pool", 1)), ("[::1]:65535", ("::1", 65535))])
def test_an_address_splits_and_joins(address, parts):
    assert split_address(address) == parts
    assert join_address(*parts) == address


@pytest.mark.parametrize("address", ["", "pool", ":1", "pool:0", "pool:65536", "::1:5", "tcp://pool:1"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ValueError, match="not HOST:PORT"):
        split_address(address)


def test_a_wildcard_host_is_reached_on_loopback():
    assert [local_address(host, 1) for host in ("0.0.0.0", "::", "pool")] == [
        "127.0.0.1:1",
        "[::1]:1",
        "pool:1",
    ]
