import dataclasses
import sys

import pytest

from opsdispatch import segment_matmul
from opsdispatch.backends.vulkan.runtime import cache, devices, probe


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("OPSDISPATCH_CACHE_DIR", str(tmp_path))
    return tmp_path / "vulkan"


def test_pipelines_are_saved_and_given_back_to_the_driver(on_vulkan, example, folder, monkeypatch):
    loaded, load, it = [], cache.load, example()
    monkeypatch.setattr(cache, "load", lambda key: loaded.append(load(key)) or loaded[-1])
    for damage in (None, "truncate", None):
        devices.close_all()
        assert on_vulkan(segment_matmul, it.x, it.ptr, it.w).tolist() == it.out
        (entry,) = folder.glob("*.pipelines")
        if damage:
            entry.write_bytes(entry.read_bytes()[:-1])
    assert [bool(data) for data in loaded] == [False, True, False]


def test_a_folder_that_others_can_write_to_is_not_used(folder):
    cache.store("key", b"code")
    assert cache.load("key") == b"code"
    folder.chmod(0o777)
    assert cache.load("key") == b""


def test_a_folder_that_cannot_be_made_costs_nothing(folder):
    folder.write_text("a file is in the way")
    cache.store("key", b"code")
    assert cache.load("key") == b""


def test_an_entry_that_has_grown_too_large_starts_again(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 4)
    cache.store("key", b"code")
    cache.store("key", b"more code")
    assert not list(folder.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="the list is kept on Linux only")
def test_the_drivers_are_asked_again_only_after_a_change(adapter, folder, monkeypatch):
    from opsdispatch.backends.vulkan.runtime.gpu import Gpu

    asked, ask = [], probe._ask_drivers
    monkeypatch.setattr(probe, "_ask_drivers", lambda: asked.append(1) or ask())

    def times_asked():
        assert probe.adapters.__wrapped__()[0] == adapter
        return len(asked)

    assert [times_asked(), times_asked()] == [1, 1]
    monkeypatch.setenv("VK_LOADER_DEBUG", "error")
    assert [times_asked(), times_asked()] == [2, 2]
    with pytest.raises(RuntimeError, match="no longer lists"):
        Gpu(dataclasses.replace(adapter, identity="unplugged"))
    assert times_asked() == 3
