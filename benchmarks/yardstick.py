"""The best matrix product that the machine can do just now, by any library that we can call."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from logprobe.engine.torch.lanes import LANES, run_in_lanes

_CPU_SHAPES = ((2048, 2048, 2048), (1024, 3072, 768))  # rows, outputs, inputs
_TURNS = 5


def products(inputs: torch.Tensor, weight: torch.Tensor) -> dict[str, Callable[[], object]]:
    """Those that this build of torch has, for this type."""
    ways: dict[str, Callable[[], object]] = {"torch": partial(torch.nn.functional.linear, inputs, weight)}
    if inputs.device.type != "cpu":
        return ways
    with suppress(AttributeError, RuntimeError):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(inputs))
        ways["oneDNN, packed"] = partial(torch.ops.mkldnn._linear_pointwise, inputs, packed, None, "none", [], "")
    if inputs.dtype == torch.float32:
        ways["NumPy"] = partial(inputs.numpy().__matmul__, weight.numpy().T)
        with suppress(AttributeError, RuntimeError):
            packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, len(inputs))
            ways["MKL, packed"] = partial(torch.ops.mkl._mkl_linear, inputs, packed, weight, None, len(inputs))
    return ways


def rates(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Each library's operations a second, on the shape and the division of threads that suit it best."""
    best: dict[str, float] = {}
    is_cpu = device.type == "cpu"
    for rows, outputs, width in _CPU_SHAPES if is_cpu else [(4096, 4096, 4096), (8192, 8192, 8192)]:
        inputs = torch.randn(rows, width, device=device, dtype=dtype)
        weight = torch.randn(outputs, width, device=device, dtype=dtype)
        for name, product in products(inputs, weight).items():
            seconds = [_seconds(partial(_repeated, product), 1 if is_cpu else 50)]
            if is_cpu and name != "NumPy" and torch.get_num_threads() >= LANES:
                seconds.append(_seconds(partial(_side_by_side, product), LANES))
            best[name] = max(best.get(name, 0), 2 * rows * outputs * width / min(seconds))
    return best


def _repeated(product: Callable[[], object], count: int) -> None:
    for _ in range(count):
        product()
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _side_by_side(product: Callable[[], object], count: int) -> None:
    list(run_in_lanes(lambda lane, item: product() is None, range(LANES), range(count), lambda: None))


def _seconds(work: Callable[[int], None], count: int) -> float:
    """For one product: the median of several turns, after one to warm up."""
    turns = []
    for _ in range(1 + _TURNS):
        began = time.perf_counter()
        work(count)
        turns.append((time.perf_counter() - began) / count)
    return statistics.median(turns[1:])
