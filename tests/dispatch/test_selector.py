import logging

import pytest
import torch

from opsdispatch import BackendError
from opsdispatch.plugin import Device, Unavailable

pytestmark = pytest.mark.filterwarnings("error:opsdispatch")


def test_best_able_kernel_wins_and_the_rest_have_reasons(install, plugin, choose):
    kernels = [
        {"name": "slow", "rank": 1},
        {"name": "fast", "rank": 2},
        {"name": "half", "dtypes": [torch.float16], "features": ["warp"]},
        {"name": "wide", "cannot": lambda problem, device: [f"K is {problem.k}"]},
        {"name": "far", "should_not": lambda problem, device: ["copies the data"]},
    ]
    install(plugin("a", *kernels))
    assert (choose().op, choose().backend, choose().kernel) == ("segment_matmul", "a", "fast")
    assert choose().rejected == {
        "a/slow": ("ranks below a/fast",),
        "a/half": ("needs the feature warp, which chip lacks", "takes float16"),
        "a/wide": ("K is 2",),
        "a/far": ("copies the data",),
        "reference/torch": ("ranks below a/fast",),
    }
    assert choose("a/far").kernel == "far"
    with pytest.raises(BackendError, match=r"(?s)float32, K=2, N=1.*a/wide +K is 2.*a/wide,auto"):
        choose("a/wide")
    assert choose("a/wide,auto").kernel == "fast"


def test_software_device_runs_only_by_name(install, plugin, choose):
    install(plugin("a", probe=lambda: [Device(name="emulator", features=["software"])]))
    assert (choose().backend, choose("a").backend) == ("reference", "a")


def test_backend_for_other_tensors_is_not_probed(install, plugin, choose):
    install(plugin("a", device_types=["cuda"], probe=lambda: pytest.fail("probed")))
    assert choose().rejected["a/only"] == ("takes tensors on cuda",)


def test_failing_build_warns_once_and_the_next_kernel_runs(install, plugin, choose):
    install(plugin("a", {"run": None, "build": lambda problem, device: 1 / 0}))
    with pytest.warns(RuntimeWarning, match="a/only could not be built: ZeroDivisionError"):
        assert choose().backend == "reference"
    assert "could not be built" in choose("a,auto").rejected["a/only"][0]


def test_failing_run_gets_no_second_try(install, plugin, choose):
    install(plugin("a", {"run": lambda *args: 1 / 0}))
    with pytest.raises(ZeroDivisionError):
        choose()


def test_fallback_warns_once_with_the_remedy(install, plugin, choose):
    def probe():
        raise Unavailable("no library", remedy="pip install it")

    install(plugin("a", probe=probe))
    with pytest.warns(RuntimeWarning, match="reference in place of 'a'.*pip install it"):
        choose()
    assert choose("a,auto").backend == "reference"


def test_choice_is_made_and_logged_once(install, plugin, choose, caplog):
    install(plugin("a"))
    with caplog.at_level(logging.DEBUG, "opsdispatch"):
        assert choose() is choose()
    assert caplog.text.count("segment_matmul(float32, K=2, N=1, on cpu) -> a/only") == 1
