"""Give values to weights that start at zero. Until training moves them, they hide every leak that lies behind them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

_ZERO = 2e-5  # a layer's scale may start at 1e-5, and rounding then drops what the layer adds
_LEAST_SHARE = 0.01  # trained weights hold a few zeros by chance


@contextmanager
def zeros_filled(names: dict[nn.Module, str], seed: int) -> Iterator[list[str]]:
    """Put filled copies in the place of such weights, and yield their names. No weight is written to."""
    places = [
        (module, key, weight)
        for module in names
        for key, weight in module._parameters.items()
        if type(weight) is nn.Parameter or isinstance(module, torch.jit.ScriptModule)
        if weight is not None and weight.is_floating_point() and weight.itemsize > 1
        if weight.layout == torch.strided and not weight.is_meta and weight.numel()
    ]
    is_all_frozen = not any(weight.requires_grad for _, _, weight in places)
    generator = torch.Generator().manual_seed(seed)
    copies: dict[int, nn.Parameter | None] = {}  # tied weights stay tied
    filled = []
    with ExitStack() as undo:
        for module, key, weight in places:
            if id(weight) not in copies:
                copies[id(weight)] = _filled(weight, generator) if _will_move(weight, is_all_frozen) else None
            if (copy := copies[id(weight)]) is not None:
                undo.callback(setattr, module, key, weight)
                setattr(module, key, copy)
                filled.append(f"{names[module]}.{key}".lstrip("."))
        yield filled


def _will_move(weight: torch.Tensor, is_all_frozen: bool) -> bool:
    """Whether the weight has zeros that training would move. A hook on its gradient may hold a mask in place, and a
    model that is frozen as a whole doesn't show what it trains: there only a weight that is all zeros counts."""
    if not weight.requires_grad and not is_all_frozen:
        return False
    share = int((weight.detach().abs() < _ZERO).count_nonzero()) / weight.numel()
    may_be_mask = is_all_frozen or bool(weight._backward_hooks)
    return share >= (1 if may_be_mask else _LEAST_SHARE)


def _filled(weight: torch.Tensor, generator: torch.Generator) -> nn.Parameter:
    """A matrix gets values of the usual size for its width. A gate or a scale gets positive ones, which open it."""
    with torch.inference_mode(False):
        drawn = torch.rand(weight.shape, generator=generator, dtype=torch.float32, device="cpu")
        if weight.squeeze().ndim > 1:
            drawn = (2 * drawn - 1) * (len(weight) / weight.numel()) ** 0.5
        else:
            drawn = 0.05 + 0.1 * drawn
        values = torch.where(weight.abs() < _ZERO, drawn.to(weight), weight.detach())
        return nn.Parameter(values, weight.requires_grad)
