"""Keep transformers from fetching kernels from the hub. They are code, and it asks for no `trust_remote_code`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from torch import nn
from transformers.integrations import hub_kernels

_FETCH_WHEN_RUN = ("fp8", "mxfp4")  # the layers of these quantisations fetch their kernels in their first pass


@contextmanager
def refusing_kernels() -> Iterator[None]:
    """Fail every fetch in this block. `use_kernels=False` doesn't stop one for the attention that a config names, nor
    those of RWKV, of a quantisation or of a GGUF file. Where transformers can do without, it then does."""
    layers = getattr(sys.modules.get("kernels"), "LayerRepository", None)
    with ExitStack() as undo:
        for owner, name in ((hub_kernels, "get_kernel_hub"), (layers, "load")):
            if hasattr(owner, name):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, _refuse)
        yield


def dequantising(config: Any) -> dict[str, Any]:
    """Return the options of `from_pretrained` that unpack weights which only a kernel from the hub could multiply."""
    quantisation = getattr(config, "quantization_config", None)
    if not isinstance(quantisation, dict) or quantisation.get("quant_method") not in _FETCH_WHEN_RUN:
        return {}
    quantisation["dequantize"] = True
    return {"config": config}


def disable_hub_kernels(module: nn.Module) -> None:
    """Stop `train()` and `eval()` from choosing kernels again, as they do in a model that its owner has loaded."""
    for part in module.modules():
        if vars(part).get("_use_kernels"):
            vars(part)["_use_kernels"] = False


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise PermissionError("a kernel from the hub needs trust_remote_code")
