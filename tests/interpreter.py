"""Without a GPU, import Triton for its interpreter before torch or transformers imports it for compiling.

Triton decides when it is first imported. The variable is not left set, so only the kernel's own tests use the kernel.
"""

import os
import sys
from importlib import import_module
from unittest.mock import patch

import torch

if sys.platform == "linux" and not torch.cuda.is_available():
    with patch.dict(os.environ, TRITON_INTERPRET="1"):
        import_module("triton.language")
