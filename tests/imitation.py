"""An imitation of GPUs: the numbers are the CPU's, and the rules are a device's.

Each storage is tagged with the device that it would lie on. An operation raises where the real device would: on tensors
of two devices, `.numpy()`, a generator of another device, float64 on MPS, and an allocation past the memory.
"""

import threading
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from logprobe.engine.torch import lazy, placement

CPU = torch.device("cpu")
_ANY_DEVICES = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "expand_as", "view_as", "is_same_size"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_", "index.Tensor"}


def _numbered(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device(device.type, 0) if device.type in ("cuda", "mps") and device.index is None else device


def _holder(tensor):
    return tensor if isinstance(tensor, lazy.LazyTensor) else torch._C.TensorBase.untyped_storage(tensor)


def _device_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(_holder(tensor), "imitated", tensor.device)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made.imitated = _numbered(device)
        return made

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return self.imitated


class Devices(TorchFunctionMode):
    """`memory` is each device's size. `used`, `peak` and `counts` record what happens."""

    def __init__(self, memory):
        super().__init__()
        self.memory, self.used, self.peak, self.counts = memory, Counter(), Counter(), Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in ("device", "is_cpu", "is_cuda", "is_mps") and func.__name__ == "__get__":
            device = _device_of(args[0])
            return device if name == "device" else name == f"is_{device.type}"
        if name in ("to", "cpu", "cuda") or (name == "as_tensor" and isinstance(args[0], Tensor)):
            return self._move(name, args, kwargs)
        if name in ("numpy", "__array__") and _device_of(args[0]) != CPU and not kwargs.get("force"):
            raise TypeError("can't convert a device's tensor to numpy. Use Tensor.cpu() first.")
        if name == "record_stream":
            return None

        device = self._common_device(name, args, kwargs)
        is_given = kwargs.get("device") is not None
        if is_given and (device := _numbered(kwargs["device"])).type in ("cuda", "mps"):
            self._check_exists(device)
            kwargs["device"] = CPU
        generator = kwargs.get("generator")
        if generator is not None and generator.device.type != device.type:
            raise RuntimeError(f"Expected a '{device.type}' device type for generator")
        if name == "scaled_dot_product_attention" and kwargs.get("enable_gqa") and args[0].dtype == torch.float32:
            self.counts["attention in the math kernel"] += args[0].shape[-2] > 64
        if name == "mm" and kwargs.pop("out_dtype", None):
            if device.type != "cuda" or not args[0].dtype == args[1].dtype == torch.bfloat16:
                raise NotImplementedError("mm.dtype takes half precision, on CUDA")
            self.counts["bfloat16 products"] += 1
            args = args[0].float(), args[1].float()
        result = func(*args, **kwargs)
        if name == "as_tensor" and device != CPU:
            result = result.clone()
        for each in tree_leaves(result):
            if isinstance(each, Tensor) and not hasattr(_holder(each), "imitated"):
                self._tag(each, device)
        return result

    def _common_device(self, name, args, kwargs):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if name in _ANY_DEVICES:
            tensors = tensors[:1]
        elif name in _INDEXING:  # indices may lie on the host
            tensors[1:] = [each for each in tensors[1:] if _device_of(each) != CPU or each.is_floating_point()]
        devices = {_device_of(each) for each in tensors}
        devices = {_device_of(each) for each in tensors if each.ndim or _device_of(each) != CPU} or devices
        if len(devices) > 1 and name != "type_as":
            self.counts["mixed devices"] += 1
            raise RuntimeError(f"Expected all tensors of {name} to be on the same device, but found {devices}")
        return _device_of(args[1]) if name == "type_as" else next(iter(devices), CPU)

    def _move(self, name, args, kwargs):
        tensor, *rest = args
        source, copy = _device_of(tensor), kwargs.pop("copy", False)
        if name == "as_tensor":
            device, dtype = kwargs.get("device"), kwargs.get("dtype")
        elif name != "to":
            device, dtype = rest[0] if rest else name, None
        elif rest and isinstance(rest[0], Tensor):
            device, dtype = _device_of(rest[0]), rest[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*rest, **kwargs)
        device = source if device is None else _numbered(device)
        if device.type == "meta":
            return tensor.to("meta", dtype)
        self._check_exists(device)
        self.counts[f"{source.type} to {device.type}"] += device != source
        result = tensor.to(dtype or tensor.dtype, copy=copy or device != source)
        return result if result is tensor else self._tag(result, device)

    def _check_exists(self, device):
        if device != CPU and device not in self.memory:
            raise RuntimeError(f"invalid device {device}")

    def _tag(self, tensor, device):
        holder = _holder(tensor)
        if device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("MPS doesn't support float64")
        if device in self.memory and not isinstance(holder, Tensor) and getattr(holder, "imitated", None) != device:
            if self.used[device] + holder.nbytes() > self.memory[device]:
                raise torch.OutOfMemoryError(f"{device} out of memory")
            self.used[device] += holder.nbytes()
            self.peak[device] = max(self.peak[device], self.used[device])
            weakref.finalize(holder, self.used.subtract, {device: holder.nbytes()})
        if device in self.memory or hasattr(holder, "imitated"):
            holder.imitated = device
        return tensor


@contextmanager
def imitating(*names, memory=2**31):
    """Imitate devices such as "cuda:0" and "cuda:1", or "mps", in this thread and in those that it starts."""
    devices = Devices(dict.fromkeys(map(_numbered, names), memory))
    new, dispatch, run = lazy.LazyTensor.__new__, lazy.LazyTensor.__torch_dispatch__, threading.Thread.run

    def new_lazy(cls, parts, dtype, device=None, *args, **kwargs):
        made = new(cls, parts, dtype, CPU, *args, **kwargs)
        made.imitated = device or _device_of(parts[0])
        return made

    def inside(function):
        def call(*args, **kwargs):
            with torch._C._EnableTorchFunction(), devices:
                return function(*args, **kwargs)

        return call

    def count(name):
        return lambda *args: devices.counts.update([name])

    state = {"get_rng_state": lambda device=0: torch.get_rng_state(), "set_rng_state": lambda state, device=0: None}
    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda **options: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: len(names),
        "current_device": lambda: 0,
        "get_device_name": lambda device=0: "Imitation",
        "get_device_capability": lambda device=0: (9, 0),
        "mem_get_info": lambda device: (memory - devices.used[_numbered(device)], memory),
        "memory_reserved": lambda device: 0,
        "memory_allocated": lambda device: 0,
        "manual_seed_all": lambda seed: None,
        "empty_cache": count("emptied"),
        "Stream": lambda device: torch.Stream(device="cpu"),
        "current_stream": lambda device: torch.Stream(device="cpu"),
        "stream": lambda stream: devices.counts.update(["fetched ahead"]) or nullcontext(),
    }
    mps = {"empty_cache": count("emptied"), "manual_seed": lambda seed: None}
    with pytest.MonkeyPatch.context() as patch:
        is_cuda = names[0].startswith("cuda")
        for name, function in (state | (cuda if is_cuda else mps)).items():
            patch.setattr(torch.cuda if is_cuda else torch.mps, name, function)
        patch.setattr(placement, "best_device", lambda: names[0])
        patch.setattr(torch, "Event", lambda **options: SimpleNamespace(record=count(""), synchronize=count("")))
        patch.setattr(torch, "Generator", _Generator)
        patch.setattr(lazy.LazyTensor, "__new__", new_lazy)
        patch.setattr(lazy.LazyTensor, "__torch_dispatch__", classmethod(inside(dispatch.__func__)))
        patch.setattr(threading.Thread, "run", inside(run))
        patch.setattr("logprobe.engine.torch.probe.find_spec", lambda name: None)  # Triton can't be imitated
        patch.setattr("logprobe.engine.torch.products._TRIAL_SIDE_ON_GPU", 64)
        with devices:
            yield devices
