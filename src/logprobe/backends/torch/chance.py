"""Fix the global random state for a while, and give the caller's back."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


def _accelerators(devices: Iterable[torch.device]) -> set[torch.device]:
    """Those of `devices` that have a random state of their own, and the GPU that a function might move to."""
    current = [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else []
    return {device for device in [*devices, *current] if device.type not in ("cpu", "meta")}


@contextmanager
def seeded(seed: int, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """The same draws from torch, NumPy and `random` in every such block, and the caller's own again after it."""
    backends = {device: torch.get_device_module(device) for device in _accelerators(devices)}
    on_devices = {device: backend.get_rng_state(device) for device, backend in backends.items()}
    on_cpu, of_numpy, of_python = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would reach every GPU, even one started later
        np.random.seed(seed % 2**32)
        random.seed(seed)
        for device, backend in backends.items():
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        torch.set_rng_state(on_cpu)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
        for device, backend in backends.items():
            backend.set_rng_state(on_devices[device], device)
