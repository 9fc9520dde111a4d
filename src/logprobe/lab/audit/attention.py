"""Watch what attention is given during a pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SOFTMAX = {torch.softmax, Tensor.softmax, functional.softmax}


class AttentionWatch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: set[tuple[int, ...]] = set()  # (queries, keys)
        self.saw_ones_and_zeros = False  # as a float mask, which is added to the scores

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
        elif func in _SOFTMAX and args:
            self.sizes.add(tuple(args[0].shape[-2:]))
        return func(*args, **kwargs)

    def _inspect(self, mask: Tensor | None) -> None:
        if mask is not None and mask.is_floating_point():
            self.saw_ones_and_zeros |= bool((mask == 1).any()) and bool(((mask == 0) | (mask == 1)).all())
