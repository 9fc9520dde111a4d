"""The model under audit, run so that two passes differ in nothing but their input."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from logprobe.backends.torch.chance import seeded
from logprobe.backends.torch.forward import evaluating, placement
from logprobe.errors import LogprobeError, first_line
from logprobe.leaks.dropout import WithoutDropout
from logprobe.leaks.example import Example
from logprobe.leaks.precision import InFloat64
from logprobe.leaks.state import Restore, remember
from logprobe.nn.shapes import main_tensor


class Subject:
    """Use it in a `with` block, at whose end every module that ran is as it was."""

    def __init__(self, model: Callable[..., Any], example: Example, seed: int) -> None:
        self.model = model
        self.example = example
        self.seed = seed
        self.roots: list[nn.Module] = []  # the model itself, or the outermost modules that a function calls
        self.n_passes = self.n_rows = 0
        self._known: set[nn.Module] = set()
        self._devices = {example.values.device}
        self._training = False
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

    def discover(self) -> None:
        """Find the modules that a function calls, before they run, so that they too can be named and put back."""
        thread = threading.get_ident()

        def notice(module: nn.Module, args: Any) -> None:
            if module not in self._known and threading.get_ident() == thread:
                self._adopt(module)
                undo.callback(remember([module], weights=False))

        with ExitStack() as undo, nn.modules.module.register_module_forward_pre_hook(notice):
            undo.callback(remember(self.roots, weights=False))
            self.output(self.example.values)

    @contextmanager
    def mode(self, training: bool) -> Iterator[None]:
        """Layers that the caller has frozen, in a model that is otherwise training, stay frozen."""
        were = {module: module.training for module in self._known}
        for root in self.roots:
            if not (training and were[root]):
                root.train(training)
        self._before_pass = remember(self.roots, weights=False)
        self._training = training
        try:
            yield
        finally:
            self._before_pass()
            self._before_pass = lambda: None
            self._training = False
            for root in self.roots:
                root.train(were[root])  # for what an override of train() does
            for module, was in were.items():
                module.training = was

    def output(self, values: Tensor, in_float64: bool = False) -> Tensor:
        """The model's output, as it lays it out, for an input of [row, position, …]."""
        self._before_pass()
        self.n_passes += 1
        self.n_rows += len(values)
        call = self.example.given_to(self.model, values)
        try:
            # Not in inference mode: a table that the model caches there could never be used in training.
            with (
                evaluating(values.device),
                torch.inference_mode(False),
                torch.no_grad(),
                seeded(self.seed, self._devices),
                WithoutDropout() if self._training else nullcontext(),
                InFloat64() if in_float64 else nullcontext(),
            ):
                output = call()
        except Exception as error:  # the user's code raises what it likes
            axes = self.example.axes
            ids = ""
            if values.is_floating_point():
                ids = " If it takes ids, give integers: on the command line, add --vocabulary."
            raise LogprobeError(
                f"The model failed on a {values.dtype} input of shape {list(axes.as_given(values).shape)}: "
                f"{type(error).__name__}: {first_line(error)}. Give an example like its real inputs, "
                f"and check time_dim={axes.time} and batch_dim={axes.batch}.{ids}"
            ) from error
        if (tensor := main_tensor(output)) is None:
            what = "a single number" if isinstance(output, Tensor) else f"a {type(output).__name__} without a tensor"
            raise LogprobeError(
                f"For an input of shape {self.example.shape} the model returns {what}, so there is no time axis. "
                "Audit a function that returns its output at each position."
            )
        return tensor.detach().clone()  # it may be a buffer that the next pass writes to

    def names(self) -> dict[nn.Module, str]:
        """As `named_modules` gives them. Modules that a function calls side by side begin with their class."""
        names: dict[nn.Module, str] = {}
        for root in self.roots:
            prefix = "" if len(self.roots) == 1 else type(root).__name__
            for name, module in root.named_modules(prefix=prefix):
                names.setdefault(module, name)
        return names

    def coarsest(self, output: Tensor) -> torch.dtype:
        """The floating-point type that limits the precision of `output`."""
        types = [tensor.dtype for tensor in (output, self.example.values) if tensor.is_floating_point()]
        types += [placement(root)[1] for root in self.roots if any(True for _ in root.parameters())]
        return max(types, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)

    def _adopt(self, root: nn.Module) -> None:
        # A forward pass may write to weights, as masked convolutions do. Those of transformers don't, and are large.
        stock = type(root).__module__.startswith("transformers.")
        self._cleanup.callback(remember([root], weights=not stock))
        inside = set(root.modules())
        self.roots = [*(other for other in self.roots if other not in inside), root]
        self._known |= inside
        self._devices |= {weight.device for weight in root.parameters()}
