"""The model under audit. Two passes differ in nothing but their input, and afterwards the model is as it was."""

import copy
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.torch.modules import device_and_dtype
from logprobe.engine.torch.numerics import exact_inference, seeded
from logprobe.engine.torch.pretrained import disable_hub_kernels
from logprobe.lab.audit.arguments import named_leaves
from logprobe.lab.audit.example import Example
from logprobe.lab.audit.modes import EVALUATION, InFloat64, Mode
from logprobe.nn.layers import main_tensor

_WITHOUT_FLOAT64 = "mps"
_REGISTERS = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_ZERO = 2e-5  # a layer's scale may start at 1e-5, and rounding then drops what the layer adds
_LEAST_ZEROS = 0.01  # of a weight's numbers: trained weights hold a few zeros by chance


@dataclass(frozen=True)
class Returned:
    """The leaves that one pass returned, by name."""

    leaves: dict[str, Any]
    main_name: str  # of the logits, or else of the first tensor

    @property
    def main(self) -> Tensor:
        return self.leaves[self.main_name]

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """Return the shapes of the tensors, but for single numbers such as a loss."""
        return {name: leaf.shape for name, leaf in self.leaves.items() if isinstance(leaf, Tensor) and leaf.ndim}


class AuditedModel:
    """A module or a function. Use it in a `with` block, at whose end every module that ran is as it was."""

    def __init__(self, function: Callable[..., Any], example: Example, seed: int) -> None:
        self.function = function
        self.seed = seed
        self.roots: list[nn.Module] = []  # the model itself, or the outermost modules that a function calls
        self.n_passes = self.n_rows = 0
        self._known: set[nn.Module] = set()
        self._devices = {tensor.device for tensor in example.arguments.tensors.values()}
        self._mode = EVALUATION
        self._cleanup = ExitStack()
        self._before_pass: Callable[[], None] = lambda: None

    def __enter__(self) -> Self:
        if isinstance(owner := getattr(self.function, "__self__", self.function), nn.Module):
            self._add_root(owner)
        if "torch._dynamo" in sys.modules:  # compiled code would hide its layers, and compile again for our shapes
            self._cleanup.enter_context(torch.compiler.set_stance("force_eager"))
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.close()

    def discover_modules(self, example: Example) -> None:
        """Find the modules that a function calls, before they run, so that they too can be named and restored."""
        thread = threading.get_ident()

        def notice(module: nn.Module, args: Any) -> None:
            if module not in self._known and threading.get_ident() == thread:
                self._add_root(module)
                undo.callback(_snapshot([module], weights=False))

        with ExitStack() as undo, nn.modules.module.register_module_forward_pre_hook(notice):
            undo.callback(_snapshot(self.roots, weights=False))
            self.run(example)

    @contextmanager
    def in_mode(self, mode: Mode) -> Iterator[None]:
        """Switch the model's mode. Layers that the caller has frozen, in a model that is training, stay frozen."""
        was_training = {module: module.training for module in self._known}
        for root in self.roots:
            if not (mode.training and was_training[root]):
                root.train(mode.training)
        self._before_pass = _snapshot(self.roots, weights=False)
        self._mode = mode
        try:
            yield
        finally:
            self._before_pass()
            self._before_pass = lambda: None
            self._mode = EVALUATION
            for root in self.roots:
                root.train(was_training[root])  # for what an override of train() does
            for module, was in was_training.items():
                module.training = was

    def run(self, example: Example, in_float64: bool = False) -> Returned:
        """Make one pass. Read its result before the next, which may write to it."""
        self._before_pass()
        self.n_passes += 1
        self.n_rows += example.n_rows
        try:
            # Not in inference mode: a table that the model caches there could never be used in training.
            with exact_inference(example.tensor.device), torch.inference_mode(False):
                args, kwargs = example.arguments.copy_for_call()
                with seeded(self.seed, self._devices), self._mode.apply(), InFloat64() if in_float64 else nullcontext():
                    output = self.function(*args, **kwargs)
        except Exception as error:  # the user's code raises what it likes
            raise _model_failure(example, error) from error
        if (main := main_tensor(output)) is None:
            what = "a single number" if isinstance(output, Tensor) else f"a {type(output).__name__} without a tensor"
            raise LogprobeError(
                f"For an input of shape {example.shape} the model returns {what}, so there is no time axis. "
                "Audit a function that returns its output at each position.",
                kind="no time axis",
            )
        self._devices.add(main.device)
        leaves = named_leaves(output, "output")
        name = next((name for name, leaf in leaves.items() if leaf is main), "output.logits")
        return Returned(leaves | {name: main}, name)

    def try_run(self, example: Example) -> Returned | None:
        """Make one pass, or return None if the model doesn't take this input."""
        try:
            return self.run(example)
        except LogprobeError:
            return None

    def output(self, example: Example, name: str | None = None, in_float64: bool = False) -> Tensor:
        """Make one pass, and return a copy of one output, by default the main one."""
        returned = self.run(example, in_float64)
        tensor = returned.leaves.get(name or returned.main_name)
        if not isinstance(tensor, Tensor):
            raise LogprobeError(
                "The model doesn't always return {name}. Audit a function that does.", kind="missing output", name=name
            )
        return tensor.detach().clone()

    @property
    def has_float64(self) -> bool:
        return all(device.type != _WITHOUT_FLOAT64 for device in self._devices)

    def modules(self) -> dict[nn.Module, str]:
        """Return every module with its name. Where a function calls several roots, names begin with their class."""
        names: dict[nn.Module, str] = {}
        for root in self.roots:
            prefix = "" if len(self.roots) == 1 else type(root).__name__
            for name, module in root.named_modules(prefix=prefix):
                names.setdefault(module, name)
        return names

    def coarsest_dtype(self, *tensors: Tensor) -> torch.dtype:
        """Return the floating-point type that limits the precision of a pass with these inputs and outputs."""
        types = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
        types += [device_and_dtype(root)[1] for root in self.roots if any(True for _ in root.parameters())]
        return max(types, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)

    def _add_root(self, root: nn.Module) -> None:
        # A forward pass may write to weights, as masked convolutions do. Those of transformers don't, and are large.
        is_stock = type(root).__module__.startswith("transformers.")
        self._cleanup.callback(_snapshot([root], weights=not is_stock))
        disable_hub_kernels(root)
        inside = set(root.modules())
        self.roots = [*(other for other in self.roots if other not in inside), root]
        self._known |= inside
        self._devices |= {weight.device for weight in root.parameters()}


def _model_failure(example: Example, error: Exception) -> LogprobeError:
    wording = (
        "The model failed on a {dtype} input of shape {shape}: {cause}. Give an example like its real inputs, "
        "and check time_dim={axes.time} and batch_dim={axes.batch}."
    )
    if example.tensor.is_floating_point():
        wording += " If it takes ids, give integers: on the command line, add --vocabulary."
    return LogprobeError(
        wording,
        kind="model failed",
        dtype=example.tensor.dtype,
        shape=example.shape,
        axes=example.axes,
        cause=f"{type(error).__name__}: {first_line(error)}",
    )


def _snapshot(roots: Iterable[nn.Module], *, weights: bool) -> Callable[[], None]:
    """Return a function that restores the modules' attributes and tensors. With `weights` it copies those too."""
    steps: list[Callable[[], Any]] = []
    tensors: dict[int, Tensor] = {}
    for module in dict.fromkeys(module for root in roots for module in root.modules()):
        steps.append(partial(_refill, vars(module), dict(vars(module))))
        for name, value in vars(module).items():
            if isinstance(value, torch.Generator):
                steps.append(partial(value.set_state, value.get_state()))
            elif name in _REGISTERS and isinstance(value, dict | set):
                steps.append(partial(_refill, value, copy.copy(value)))
            elif isinstance(value, dict | list):
                steps.append(partial(_refill_cache, value, copy.copy(value)))
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values()]
        tensors |= {id(tensor): tensor for tensor in own if isinstance(tensor, Tensor)}
    for tensor in tensors.values():
        if nn.parameter.is_lazy(tensor):
            raise LogprobeError(
                "The model has lazy layers, which the audit would initialise. Call it once first.", kind="lazy layers"
            )
        is_weight = isinstance(tensor, nn.Parameter)
        if tensor.layout == torch.strided and not tensor.is_meta and (weights or not is_weight):
            saved = tensor.detach().to("cpu" if is_weight else tensor.device, copy=True)
            steps.append(partial(_restore_tensor, tensor, saved))
        if tensor.grad_fn is None:
            steps.append(partial(_leave_graph, tensor))

    def restore() -> None:
        for step in steps:
            step()

    return restore


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(saved)
    else:
        container.update(saved)


def _refill_cache(container: Any, saved: Any) -> None:
    """Restore a container that holds tensors. Others, such as those of hooks, are not a memory of the inputs."""
    if container and any(isinstance(leaf, Tensor) for leaf in tree_leaves(container)):
        _refill(container, saved)


def _leave_graph(tensor: Tensor) -> None:
    """Detach a buffer that was written to with gradients on, or it would tie the caller's backward pass to ours."""
    if tensor.grad_fn is not None and not tensor._is_view():
        tensor.detach_()


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    """Write through `.data`, so that a backward pass which the caller has yet to run sees no change."""
    saved = saved.to(tensor.device)
    if tensor.shape != saved.shape or tensor.dtype != saved.dtype:
        tensor.data = saved.clone()
    elif not torch.equal(tensor, saved):
        tensor.data.copy_(saved)


@contextmanager
def fill_zero_weights(model: AuditedModel) -> Iterator[list[str]]:
    """Put filled copies in the place of weights that hold zeros, and yield their names. No weight is written to.

    Until training moves them, such zeros hide every leak that lies behind them.
    """
    names = model.modules()
    places = [
        (module, key, weight)
        for module in names
        for key, weight in module._parameters.items()
        if type(weight) is nn.Parameter or isinstance(module, torch.jit.ScriptModule)
        if weight is not None and weight.is_floating_point() and weight.itemsize > 1
        if weight.layout == torch.strided and not weight.is_meta and weight.numel()
    ]
    is_all_frozen = not any(weight.requires_grad for _, _, weight in places)
    generator = torch.Generator().manual_seed(model.seed)
    copies: dict[int, nn.Parameter | None] = {}  # tied weights stay tied
    filled = []
    with ExitStack() as undo:
        for module, key, weight in places:
            if id(weight) not in copies:
                copies[id(weight)] = _fill(weight, generator) if _has_trainable_zeros(weight, is_all_frozen) else None
            if copies[id(weight)] is not None:
                undo.callback(setattr, module, key, weight)
                setattr(module, key, copies[id(weight)])
                filled.append(f"{names[module]}.{key}".lstrip("."))
        yield filled


def _has_trainable_zeros(weight: Tensor, is_all_frozen: bool) -> bool:
    """Say whether the weight has zeros that training would move.

    A hook on its gradient may hold a mask in place, and a model that is frozen as a whole doesn't show what it trains.
    There only a weight that is all zeros counts.
    """
    if not weight.requires_grad and not is_all_frozen:
        return False
    share = int((weight.detach().abs() < _ZERO).count_nonzero()) / weight.numel()
    may_be_mask = is_all_frozen or bool(weight._backward_hooks)
    return share >= (1 if may_be_mask else _LEAST_ZEROS)


def _fill(weight: Tensor, generator: torch.Generator) -> nn.Parameter:
    """Replace a matrix's zeros by values of the usual size, and a gate's or a scale's by positive ones that open it."""
    with torch.inference_mode(False):
        drawn = torch.rand(weight.shape, generator=generator, dtype=torch.float32, device="cpu")
        if weight.squeeze().ndim > 1:
            drawn = (2 * drawn - 1) * (len(weight) / weight.numel()) ** 0.5
        else:
            drawn = 0.05 + 0.1 * drawn
        values = torch.where(weight.abs() < _ZERO, drawn.to(weight), weight.detach())
        return nn.Parameter(values, weight.requires_grad)
