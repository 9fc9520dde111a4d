"""Tell a faint leak from rounding.

Later inputs can change how earlier outputs are rounded, in a convolution by FFT or a mixture of experts. In float64
that shrinks to nothing, and a leak keeps its size.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

_WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
_WIDER[torch.complex64] = torch.complex128


def rounding(dtype: torch.dtype) -> float:
    """The share of the largest output that rounding alone is allowed to move another."""
    limits = torch.finfo(dtype)
    return float(limits.eps * {64: 65536, 32: 256}.get(limits.bits, 4))


def doubt(dtype: torch.dtype) -> float:
    """The share up to which a movement is measured again in float64."""
    return 1e-3 if torch.finfo(dtype).bits >= 32 else math.inf


def magnitude(values: Tensor) -> float:
    """The largest value, but for those that rule a class out."""
    sizes = as_floats(values).abs()
    return float(sizes.masked_fill(~(sizes < 1e8), 0).max()) if sizes.numel() else 0.0


def distance(one: Tensor, other: Tensor) -> Tensor:
    """How far each element has moved. Infinity and NaN equal themselves, and are infinitely far from a number."""
    same = (one == other) | (one.isnan() & other.isnan())
    return (as_floats(one) - as_floats(other)).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def as_floats(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _grouped_mm(rows: Tensor, weights: Tensor, offs: Tensor, bias: None = None, out_dtype: Any = None) -> Tensor:
    """The product in transformers' mixtures of experts, which torch doesn't have in float64."""
    *groups, unused = torch.tensor_split(rows, offs.tolist())
    products = [group @ weight for group, weight in zip(groups, weights, strict=True)]
    return torch.cat([*products, unused.new_zeros(len(unused), weights.shape[-1])])


_STAND_INS: dict[Any, Callable[..., Tensor]] = {torch._grouped_mm: _grouped_mm}
_STAND_INS |= dict.fromkeys((Tensor.float, Tensor.half, Tensor.bfloat16), Tensor.double)


class InFloat64(TorchFunctionMode):
    """Runs every torch operation in float64, whatever casts the code makes. No module is converted or copied."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # so that what is written to a buffer is there to read

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self._widened, (args, kwargs or {}))
        func = _STAND_INS.get(func, func)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype in _WIDER:
            return result.to(_WIDER[result.dtype])
        return result

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        if not isinstance(value, Tensor) or value.dtype not in _WIDER:
            return value
        if isinstance(value, nn.Parameter):
            return value.to(_WIDER[value.dtype])
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value.to(_WIDER[value.dtype])
        return self._copies[id(value)][1]
