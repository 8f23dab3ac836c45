import numpy as np
import pytest

from resnet.features import cache


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RESNET_CACHE_DIR", str(tmp_path))


def test_features_outlast_the_process_and_the_least_used_go_first(tmp_path):
    keys = [cache.key("weights", bytes([number])) for number in range(4)]
    with cache.opened(3 * 40_000) as first:
        for number, key in enumerate(keys):
            first.write({key: np.full(10_000, number)})
    size = (tmp_path / "features/version-1.sqlite").stat().st_size
    with cache.opened(3 * 40_000) as second:
        assert [vector[0] for _, vector in second.read(keys[:1])] == [0]
        second.trim()
        assert [(index, vector[0]) for index, vector in second.read(keys)] == [(0, 0), (2, 2), (3, 3)]
        assert second.count([cache.key("other weights", b"\0")]) == 0
    assert (tmp_path / "features/version-1.sqlite").stat().st_size < size - 30_000


def test_a_damaged_cache_is_replaced(tmp_path, capsys):
    (tmp_path / "features").mkdir()
    (tmp_path / "features/version-1.sqlite").write_bytes(b"no database" * 100)
    with cache.opened(2**20) as opened:
        opened.write({b"key": np.ones(2)})
        assert opened.count([b"key"]) == 1
    assert "is damaged" in capsys.readouterr().err
