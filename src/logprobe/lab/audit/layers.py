"""Find the first layer at fault: the innermost that takes a clean input and gives an output that has leaked."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from logprobe.core.errors import LogprobeError
from logprobe.lab.audit.interventions import Experiment, Intervention, Measurement
from logprobe.lab.audit.modes import without_fast_path
from logprobe.lab.audit.routes import distance, magnitude
from logprobe.nn.layers import main_tensor

Call = tuple[nn.Module, int]  # a module, and how often its caller had called it before


@dataclass(frozen=True)
class _Trace:
    """One pass, with the tensors of the calls that one module makes."""

    result: Tensor
    inputs: dict[Call, list[Tensor]]
    outputs: dict[Call, Tensor]


def find_leaking_layer(found: Measurement, leak: Intervention) -> nn.Module | None:
    """Search from the outside in, so that a sound block is never opened, whatever it does with time inside."""
    path: list[Call] = []
    try:
        while (call := _leaking_call(found, leak, path)) is not None:
            path.append(call)
            if not any(True for _ in call[0].children()):
                break
    except LogprobeError:  # the model doesn't run with hooks, or with an output replaced: the verdict stands
        pass
    return path[-1][0] if path else None


def _leaking_call(found: Measurement, leak: Intervention, path: list[Call]) -> Call | None:
    """Return the call in which the leak arises, among those that the last of `path` makes, or None for its own code."""
    experiment = found.experiment
    before = _trace(experiment, experiment.batch.original, path)
    after = _trace(experiment, leak.inputs, path)
    share = found.tolerance / (found.scale or 1)

    def leaked(one: Tensor, other: Tensor) -> bool:
        if one.shape != other.shape:
            return False
        tolerance = share * magnitude(one) if one.is_floating_point() else 0
        moved = (distance(one, other) > tolerance).cpu()
        return bool(moved.any()) and all(part.any() for part in _protected_parts(moved, leak.protected))

    def matters(call: Call) -> bool:
        """Say whether the outputs that leak take anything from this call. A side branch may see what it likes."""
        undone = _trace(experiment, leak.inputs, path, {call: before.outputs[call]}).result
        moved = experiment.movement(undone, after.result).movedim(leak.along, 0)
        return bool(moved[leak.protected].max() > found.tolerance)

    repeats = Counter(module for module, _ in before.outputs)
    for call, output in before.outputs.items():
        if leak.along == 1 and repeats[call[0]] >= len(leak.protected) - 1 > 1:
            continue  # a cell that is called at each position: the later calls may well move
        if call not in after.outputs or not leaked(output, after.outputs[call]):
            continue
        if len(before.outputs) == 1 or matters(call):
            had_leaked = any(map(leaked, before.inputs[call], after.inputs[call]))
            return None if had_leaked else call
    return None


def _protected_parts(moved: Tensor, protected: Tensor) -> Iterator[Tensor]:
    """Yield the protected part of a tensor, for each place where its positions (or rows) could be."""
    length = len(protected)
    for axis, size in enumerate(moved.shape):
        along = moved.movedim(axis, 0).reshape(size, -1).any(1)
        if size % length == 0:  # the axis itself, or it is flattened together with others
            others = size // length
            for outer in range(1, others + 1):
                if others % outer == 0:
                    yield along.reshape(outer, length, -1)[:, protected]
        if size > length and (size % length or (moved.ndim > 2 and length not in moved.shape)):  # padded
            yield along[:length][protected]
    if moved.ndim > 2 and moved.shape[-2:] == (length, length):  # attention scores, before their mask
        yield moved[..., protected, :][..., protected]


def _is_plain(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_nested or value.is_quantized)


def _trace(
    experiment: Experiment, values: Tensor, path: list[Call], replaced: dict[Call, Tensor] | None = None
) -> _Trace:
    """Run one pass, and record the calls that the last of `path` makes. Some may have their outputs replaced."""
    inputs: dict[Call, list[Tensor]] = {}
    outputs: dict[Call, Tensor] = {}
    stack: list[Call] = []
    counts: list[Counter[nn.Module]] = [Counter()]

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        call = module, counts[-1][module]
        counts[-1][module] += 1
        if stack == path:
            inputs[call] = [value.detach().clone() for value in (*args, *kwargs.values()) if _is_plain(value)]
        stack.append(call)
        counts.append(Counter())

    def leave(module: nn.Module, args: Any, output: Any) -> Any:
        call = stack.pop()
        counts.pop()
        if stack != path or not _is_plain(tensor := main_tensor(output)):
            return None
        if replaced and call in replaced:
            return tree_map(lambda leaf: replaced[call].clone() if leaf is tensor else leaf, output)
        outputs[call] = tensor.detach().clone()
        return None

    with ExitStack() as hooks:
        # The fast path of torch's transformer layers passes nested tensors around, which can't be compared.
        hooks.enter_context(without_fast_path())
        for module in experiment.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        return _Trace(experiment.run(values), inputs, outputs)
