"""Random draws that repeat, and leave the caller's random state as it was."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


def fixed_noise(*shape: int) -> torch.Tensor:
    """The same normal draws every time, in float32 on the CPU. No global state is touched."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _accelerators(devices: Iterable[torch.device]) -> set[torch.device]:
    """Those of `devices` that have a random state of their own, and the GPU that a function might move to."""
    used = set(devices)
    if torch.cuda.is_initialized():
        used.add(torch.device("cuda", torch.cuda.current_device()))
    return {device for device in used if device.type not in ("cpu", "meta")}


@contextmanager
def seeded(seed: int, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """The same draws from torch, NumPy and `random` in every such block, and the caller's own again after it."""
    drivers = {device: torch.get_device_module(device) for device in _accelerators(devices)}
    on_devices = {device: driver.get_rng_state(device) for device, driver in drivers.items()}
    on_cpu = torch.get_rng_state()
    of_numpy = np.random.get_state()
    of_python = random.getstate()
    try:
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would reach every GPU, even one started later
        np.random.seed(seed % 2**32)
        random.seed(seed)
        for device, driver in drivers.items():
            driver.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        torch.set_rng_state(on_cpu)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
        for device, driver in drivers.items():
            driver.set_rng_state(on_devices[device], device)
