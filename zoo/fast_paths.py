"""The guard that allows a fast path only while it computes what the network's plain code does."""

import copy
import pickle
import random
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from voxlens.core.torch_private import has_hooks

Check = Callable[[Any], None]
"""Runs a fast path and the plain code on a float64 CPU network, and raises if they differ."""
TRIALS = (True, 100), (False, 1)
"""The training mode and the bias scale of each trial. Large biases expose an edit such as a clamp."""


class FastPathGuard:
    """Decides whether a fast path may replace a network's `forward`.

    Args:
        classes: The module classes that the fast paths reproduce. A guarded network stores the list of its
            constructor's submodules as `original_submodules`.
    """

    def __init__(self, classes: Iterable[type[nn.Module]]) -> None:
        self._forwards = {cls: cls.forward for cls in classes}
        self._results: WeakKeyDictionary[nn.Module, dict[tuple[Any, ...], bool]] = WeakKeyDictionary()

    def is_allowed(self, network: nn.Module, check: Check) -> bool:
        """Return whether `network` is unmodified and passes the numerical `check`.

        A subclass, a patched `forward`, a replaced submodule or any hook is detected on each call, without
        tensor operations. Edited source code is detected by `check`, which runs once for each network.
        """
        modules = list(network.modules())
        if modules[1:] != network.original_submodules or any(
            self._forwards.get(type(module)) is not type(module).forward
            or "forward" in vars(module)
            or has_hooks(module)
            for module in modules
        ):
            return False
        # A notebook's autoreload replaces a function's code in place.
        key = check, *(id(forward.__code__) for forward in self._forwards.values())
        results = self._results.setdefault(network, {})
        if key not in results:
            results[key] = _run_check(network, check)
        return results[key]


def _get_rng_states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()


@torch.inference_mode(False)
@torch.enable_grad()
def _run_check(network: nn.Module, check: Check) -> bool:
    """Run `check` on CPU copies of `network` with random weights, in training and evaluation mode.

    The real weights are never read, so there is no host synchronization, and zeros can't hide an edit.
    Code that draws from a global generator fails the check, and the generator's state is restored.
    """
    states, generator = _get_rng_states(), torch.Generator().manual_seed(0)
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            for training, bias_scale in TRIALS:
                parameters = {}
                for parameter in network.parameters():
                    scale = bias_scale if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
                    values = torch.randn(parameter.shape, dtype=torch.float64, generator=generator)
                    parameters[id(parameter)] = nn.Parameter(scale * values)
                clone: Any = copy.deepcopy(network, parameters).cpu()
                clone.original_submodules = None  # Its `forward` now runs the plain code.
                check(clone.train(training))
        return pickle.dumps(_get_rng_states()) == pickle.dumps(states)
    except Exception:  # Edited code may fail in any way on the check's inputs.
        return False
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(torch.from_numpy(states[2]))
