"""Files without a name, for a run's text and tokens. No folder lists them, and the system frees them after a kill."""

import os
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray


def unnamed_file(folder: Path) -> IO[bytes]:
    """Open one on the folder's disk. It is beside the folder if it can be, as NFS and Windows do list such files."""
    parent = folder.resolve().parent
    if parent.stat().st_dev == folder.stat().st_dev and os.access(parent, os.W_OK):
        folder = parent
    return tempfile.TemporaryFile(dir=folder)


def mapped(file: IO[bytes], dtype: Any) -> NDArray[Any]:
    """Return what was written as an array, which outlives the file's closing."""
    file.flush()
    return np.memmap(file, dtype, "r") if file.tell() else np.zeros(0, dtype)
