"""Takes the place of CUDA graphs, so that all the rest of `graphed` runs on the CPU."""

import contextlib

import torch


class Rerun:
    """As a graph does, it keeps the modes that it was recorded in."""

    def __init__(self, function):
        self._function, self._has_grad = function, torch.is_grad_enabled()
        self._cast = torch.is_autocast_enabled("cpu")
        with torch.random.fork_rng([]):
            self.replay()

    def replay(self):
        casts = torch.autocast("cpu", enabled=self._cast, cache_enabled=False)
        with torch.inference_mode(False), torch.set_grad_enabled(self._has_grad), casts:
            self.result = self._function()


class Rerunner:
    device_type = "cpu"
    record = Rerun
    aside = contextlib.nullcontext

    def __init__(self, device):
        pass

    def await_last_call(self):
        pass

    def free_cache(self):
        pass

    def seconds(self, function):
        return 0
