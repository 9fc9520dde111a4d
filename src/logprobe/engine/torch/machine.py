"""All about the machine and the libraries on which a trial's verdict may depend."""

import hashlib
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers

_SWITCHES = ("MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "TRITON_INTERPRET")


def processor() -> list[Any]:
    return [_processor_name(), torch.backends.cpu.get_cpu_capability(), *map(os.environ.get, _SWITCHES)]


def circumstances(device: torch.device) -> list[Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return [*processor(), name, torch.__version__, transformers.__version__, _own_code()]


@cache
def _processor_name() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return f"{platform.machine()} {platform.processor()}"


@cache
def _own_code() -> str:
    """The back end's source, which changes more often than our version number."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
