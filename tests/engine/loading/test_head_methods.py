import pytest

from paceline_engine.loading.heads.methods import find_method
from tests.engine.loading.hub import REPOSITORY
from tests.heads.cases import RECORDED


def test_a_head_on_the_hub_is_told_from_a_model_by_its_config_alone(hub):
    hub.publish(RECORDED / "target")
    hub.publish(RECORDED / "dflash", "head")
    assert find_method(REPOSITORY, None) is None
    assert find_method(f"{REPOSITORY}@head", None) == find_method(REPOSITORY, None, "head") == "dflash"
    assert find_method("org/absent", None) is None
    assert set(hub.downloaded) == {"config.json"}


@pytest.mark.parametrize("config", [None, b"", b"[1]", b"\xff"])
def test_an_unreadable_config_is_left_for_loading_to_report(tmp_path, config):
    if config is not None:
        (tmp_path / "config.json").write_bytes(config)
    assert find_method(str(tmp_path), None) is None
