"""The ways to run a model. It may take another path in each, and leak in one alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode
from torch.utils._pytree import tree_map

# These hand their `training` argument on by name, however they were called.
_DROPOUTS = {
    functional.alpha_dropout,
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.feature_alpha_dropout,
    functional.multi_head_attention_forward,
}
_SOFTMAXES = {torch.softmax, Tensor.softmax, functional.softmax}
_WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
_WIDER[torch.complex64] = torch.complex128


@dataclass(frozen=True)
class Mode:
    name: str
    training: bool
    gradients: bool

    @contextmanager
    def apply(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            if self.gradients:  # no backward pass follows, so no activation is kept for one
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda none: none))
            if self != EVALUATION:  # only there may torch's transformer layers use their fused kernel
                stack.enter_context(without_fast_path())  # gradients alone leave frozen layers on it
            if self.training:
                stack.enter_context(_WithoutDropout())
            yield


EVALUATION = Mode("evaluation", training=False, gradients=False)
GRADIENTS = Mode("gradients", training=False, gradients=True)
TRAINING = Mode("training", training=True, gradients=True)


def without_fast_path() -> BaseTorchFunctionMode:
    """Return a context that takes layers off the fast path. Unlike torch.backends.mha, it holds for one thread."""
    return BaseTorchFunctionMode()


class _WithoutDropout(TorchFunctionMode):
    """Turn dropout off. It can only hide a leak, and its masks can shift with the input.

    Other kinds than torch's own still run, with the same seed in every pass.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            kwargs = kwargs | {"training": False}
        elif func is functional.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)


class InFloat64(TorchFunctionMode):
    """Run every torch operation in float64, whatever casts the code makes. No module is converted or copied."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # so that what is written to a buffer is there to read

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self._widen, (args, kwargs or {}))
        func = _FLOAT64_VERSIONS.get(func, func)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype in _WIDER:
            return result.to(_WIDER[result.dtype])
        return result

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        if not isinstance(value, Tensor) or value.dtype not in _WIDER:
            return value
        if isinstance(value, nn.Parameter):
            return value.to(_WIDER[value.dtype])
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value.to(_WIDER[value.dtype])
        return self._copies[id(value)][1]


def _grouped_mm(rows: Tensor, weights: Tensor, offs: Tensor, bias: None = None, out_dtype: Any = None) -> Tensor:
    """Compute the product of transformers' mixtures of experts, which torch doesn't have in float64."""
    *groups, unused = torch.tensor_split(rows, offs.tolist())
    products = [group @ weight for group, weight in zip(groups, weights, strict=True)]
    return torch.cat([*products, unused.new_zeros(len(unused), weights.shape[-1])])


_FLOAT64_VERSIONS: dict[Any, Callable[..., Tensor]] = {torch._grouped_mm: _grouped_mm}
_FLOAT64_VERSIONS |= dict.fromkeys((Tensor.float, Tensor.half, Tensor.bfloat16), Tensor.double)


class AttentionRecorder(TorchFunctionMode):
    """Record what attention is given during a pass."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: set[tuple[int, ...]] = set()  # (queries, keys)
        self.saw_float_mask = False  # of ones and zeros, which is added to the scores and hides nothing

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.multi_head_attention_forward:
            self.sizes.add((len(args[0]), len(args[1])))
            self._inspect(kwargs.get("attn_mask"))
            self._inspect(kwargs.get("key_padding_mask"))
        elif func is functional.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
            self.sizes.add((given["query"].shape[-2], given["key"].shape[-2]))
            self._inspect(given.get("attn_mask"))
        elif func in _SOFTMAXES and args:
            self.sizes.add(tuple(args[0].shape[-2:]))
        return func(*args, **kwargs)

    def _inspect(self, mask: Tensor | None) -> None:
        if mask is not None and mask.is_floating_point():
            self.saw_float_mask |= bool((mask == 1).any()) and bool(((mask == 0) | (mask == 1)).all())
