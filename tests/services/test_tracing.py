from importlib.metadata import PackageNotFoundError

import pytest

from paceline_services.telemetry import tracing


@pytest.mark.parametrize("text", ["collector:4317", "http://collector", "http://collector:4318/v1/traces"])
def test_an_endpoint_that_cannot_be_a_grpc_port_is_refused(text):
    with pytest.raises(ValueError, match="collector's gRPC port"):
        tracing.collector_url(text)


def test_tracing_without_its_packages_names_the_extra(monkeypatch):
    def missing(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(tracing, "version", missing)
    with pytest.raises(ValueError, match=r"\.\[tracing\]"):
        tracing.collector_url("http://127.0.0.1:4317")
