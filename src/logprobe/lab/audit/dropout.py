"""Training mode without dropout, which can only hide a leak, and whose masks can shift with the input."""

from collections.abc import Callable
from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode

# These hand their `training` argument on by name, however they were called.
_WITH_A_SWITCH = {
    functional.alpha_dropout,
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.feature_alpha_dropout,
    functional.multi_head_attention_forward,
}


class WithoutDropout(TorchFunctionMode):
    """Other kinds of dropout still run, with the same seed in every pass."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _WITH_A_SWITCH:
            kwargs = kwargs | {"training": False}
        elif func is functional.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
