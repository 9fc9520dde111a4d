"""Keep torch's switches from lowering a model's precision, and run a half-precision model in float32."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from logprobe.engine.torch.twin import shared_copy

HALF = (torch.float16, torch.bfloat16)
_LOOKUPS = (torch.ops.aten.embedding.default, torch.ops.aten.select.int, torch.ops.aten.slice.Tensor)


class _Float32Products:
    """A block in which float32 products use no TF32 or bfloat16.

    The switches hold for the whole process, so the first thread to enter sets them, and the last puts them back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_inside = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_inside:
                self._undo.enter_context(_switches_off())
            self._n_inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if not self._n_inside:
                self._undo.close()


float32_products = _Float32Products()


@contextmanager
def _switches_off() -> Iterator[None]:
    """torch has an older switch and newer ones, and refuses to multiply on a GPU when they disagree."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    if torch.cuda.is_initialized():
        switches += [backends.cudnn.conv, backends.cudnn.rnn]  # these two are on by default
    before = [switch.fp32_precision for switch in switches]
    older = "highest"
    with suppress(RuntimeError):  # the caller has set the newer ones
        older = torch.get_float32_matmul_precision()
    if older != "highest":
        torch.set_float32_matmul_precision("highest")
    for switch, value in zip(switches, before, strict=True):
        if value in ("tf32", "bf16"):
            switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        if older != "highest":
            torch.set_float32_matmul_precision(older)
        for switch, value in zip(switches, before, strict=True):
            if switch.fp32_precision != value:
                switch.fp32_precision = value


class _Widened(Tensor):
    """A half-precision tensor that acts as float32. It is converted for each use, so the model is never held twice."""

    stored: Tensor

    def __new__(cls, stored: Tensor) -> "_Widened":
        made = Tensor._make_wrapper_subclass(cls, stored.shape, dtype=torch.float32, device=stored.device)
        made.stored = stored
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _LOOKUPS and isinstance(args[0], cls):
            return func(args[0].stored, *args[1:], **(kwargs or {})).float()
        return func(*_converted(args), **{name: _converted(value) for name, value in (kwargs or {}).items()})


def _converted(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_converted(each) for each in value]
    return value.stored.float() if isinstance(value, _Widened) else value


def upcast_copy(module: nn.Module) -> nn.Module:
    """A twin that computes in float32, for a trial whose verdict rounding could hide. Run it without gradients."""
    copy = shared_copy(module)
    with torch.inference_mode():
        for layer in copy.modules():
            for own in (layer._parameters, layer._buffers, vars(layer)):
                own.update({name: _in_float32(value) for name, value in own.items()})
    return copy


def _in_float32(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in HALF:  # such as the type in which a quantised layer computes
        return torch.float32
    if type(value) not in (Tensor, nn.Parameter) or value.dtype not in HALF:
        return value
    if value.is_meta:  # accelerate converts an offloaded weight to the type of its placeholder
        return nn.Parameter(value.float(), requires_grad=False)
    return _Widened(value.detach())
