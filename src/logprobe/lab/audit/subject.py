"""The model under audit, run so that two passes differ in nothing but their input."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.torch.modules import device_and_dtype
from logprobe.engine.torch.numerics import exact_inference, seeded
from logprobe.engine.torch.pretrained import disable_hub_kernels
from logprobe.lab.audit.example import Example
from logprobe.lab.audit.modes import EVALUATION, Mode
from logprobe.lab.audit.parts import parts
from logprobe.lab.audit.precision import InFloat64
from logprobe.lab.audit.state import Restore, remember
from logprobe.nn.layers import main_tensor

_WITHOUT_FLOAT64 = "mps"


@dataclass(frozen=True)
class Returned:
    """What one pass returned, by name."""

    parts: dict[str, Any]
    main_name: str  # the logits, or else the first tensor

    @property
    def main(self) -> Tensor:
        return self.parts[self.main_name]

    @property
    def n_tensors(self) -> int:
        """Single numbers, such as a loss, aside."""
        return sum(isinstance(part, Tensor) and part.ndim > 0 for part in self.parts.values())


class Subject:
    """Use it in a `with` block, at whose end every module that ran is as it was."""

    def __init__(self, model: Callable[..., Any], example: Example, seed: int) -> None:
        self.model = model
        self.seed = seed
        self.roots: list[nn.Module] = []  # the model itself, or the outermost modules that a function calls
        self.n_passes = self.n_rows = 0
        self._known: set[nn.Module] = set()
        self._devices = {tensor.device for tensor in example.arguments.tensors.values()}
        self._mode = EVALUATION
        self._cleanup = ExitStack()
        self._before_pass: Restore = lambda: None

    def __enter__(self) -> "Subject":
        if isinstance(owner := getattr(self.model, "__self__", self.model), nn.Module):
            self._adopt(owner)
        if "torch._dynamo" in sys.modules:  # compiled code would hide its layers, and compile again for our shapes
            self._cleanup.enter_context(torch.compiler.set_stance("force_eager"))
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.close()

    def discover(self, example: Example) -> None:
        """Find the modules that a function calls, before they run, so that they too can be named and put back."""
        thread = threading.get_ident()

        def notice(module: nn.Module, args: Any) -> None:
            if module not in self._known and threading.get_ident() == thread:
                self._adopt(module)
                undo.callback(remember([module], weights=False))

        with ExitStack() as undo, nn.modules.module.register_module_forward_pre_hook(notice):
            undo.callback(remember(self.roots, weights=False))
            self.run(example)

    @contextmanager
    def mode(self, mode: Mode) -> Iterator[None]:
        """Layers that the caller has frozen, in a model that is otherwise training, stay frozen."""
        were = {module: module.training for module in self._known}
        for root in self.roots:
            if not (mode.training and were[root]):
                root.train(mode.training)
        self._before_pass = remember(self.roots, weights=False)
        self._mode = mode
        try:
            yield
        finally:
            self._before_pass()
            self._before_pass = lambda: None
            self._mode = EVALUATION
            for root in self.roots:
                root.train(were[root])  # for what an override of train() does
            for module, was in were.items():
                module.training = was

    def run(self, example: Example, in_float64: bool = False) -> Returned:
        """Read the result before the next pass, which may write to it."""
        self._before_pass()
        self.n_passes += 1
        self.n_rows += len(example.values)
        try:
            with ExitStack() as stack:
                stack.enter_context(exact_inference(example.tensor.device))
                # Not in inference mode: a table that the model caches there could never be used in training.
                stack.enter_context(torch.inference_mode(False))
                call = example.arguments.given_to(self.model)
                stack.enter_context(seeded(self.seed, self._devices))
                stack.enter_context(self._mode.applied())
                if in_float64:
                    stack.enter_context(InFloat64())
                output = call()
        except Exception as error:  # the user's code raises what it likes
            raise LogprobeError(_failure(example, error)) from error
        if (main := main_tensor(output)) is None:
            what = "a single number" if isinstance(output, Tensor) else f"a {type(output).__name__} without a tensor"
            raise LogprobeError(
                f"For an input of shape {example.shape} the model returns {what}, so there is no time axis. "
                "Audit a function that returns its output at each position."
            )
        self._devices.add(main.device)
        found = parts(output, "output")
        name = next((name for name, part in found.items() if part is main), "output.logits")
        return Returned(found | {name: main}, name)

    def attempt(self, example: Example) -> Returned | None:
        """None if the model doesn't take this input."""
        try:
            return self.run(example)
        except LogprobeError:
            return None

    def output(self, example: Example, name: str | None, in_float64: bool = False) -> Tensor:
        """One output, by default the main one, as the model lays it out."""
        returned = self.run(example, in_float64)
        tensor = returned.parts.get(name or returned.main_name)
        if not isinstance(tensor, Tensor):
            raise LogprobeError(f"The model doesn't always return {name}. Audit a function that does.")
        return tensor.detach().clone()

    @property
    def has_float64(self) -> bool:
        return all(device.type != _WITHOUT_FLOAT64 for device in self._devices)

    def names(self) -> dict[nn.Module, str]:
        """As `named_modules` gives them. Modules that a function calls side by side begin with their class."""
        names: dict[nn.Module, str] = {}
        for root in self.roots:
            prefix = "" if len(self.roots) == 1 else type(root).__name__
            for name, module in root.named_modules(prefix=prefix):
                names.setdefault(module, name)
        return names

    def coarsest(self, *tensors: Tensor) -> torch.dtype:
        """The floating-point type that limits the precision of a pass with these inputs and outputs."""
        types = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
        types += [device_and_dtype(root)[1] for root in self.roots if any(True for _ in root.parameters())]
        return max(types, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)

    def _adopt(self, root: nn.Module) -> None:
        # A forward pass may write to weights, as masked convolutions do. Those of transformers don't, and are large.
        stock = type(root).__module__.startswith("transformers.")
        self._cleanup.callback(remember([root], weights=not stock))
        disable_hub_kernels(root)
        inside = set(root.modules())
        self.roots = [*(other for other in self.roots if other not in inside), root]
        self._known |= inside
        self._devices |= {weight.device for weight in root.parameters()}


def _failure(example: Example, error: Exception) -> str:
    ids = ""
    if example.tensor.is_floating_point():
        ids = " If it takes ids, give integers: on the command line, add --vocabulary."
    return (
        f"The model failed on a {example.tensor.dtype} input of shape {example.shape}: "
        f"{type(error).__name__}: {first_line(error)}. Give an example like its real inputs, "
        f"and check time_dim={example.axes.time} and batch_dim={example.axes.batch}.{ids}"
    )
