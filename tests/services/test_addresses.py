import socket
import sys

import pytest

from paceline_services.network.addresses import join_address, local_address, reserved_port, split_address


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


def test_a_reserved_port_refuses_connections_and_is_kept_for_a_server_that_starts_twice():
    with reserved_port() as port:
        for _ in range(2):
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port))
            with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
                stranger.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a port is reserved only by TIME_WAIT")
def test_a_port_stays_reserved_when_its_time_wait_is_over(monkeypatch):
    monkeypatch.setattr("paceline_services.network.addresses.reserve", lambda each: each.getsockname()[1])
    with reserved_port() as port, socket.socket() as stranger, pytest.raises(OSError, match="in use"):
        stranger.bind(("127.0.0.1", port))
