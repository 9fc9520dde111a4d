"""Time and peak memory of reading a large word table and joining it into texts. Linux only."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from memory import megabytes

import logprobe as lp
from logprobe.io.writing.export import write_file


def measure(path: str) -> None:
    read, before, began = lp.read, megabytes("VmRSS"), time.perf_counter()
    texts = read(path, column="word", group="item", order="zone")
    n_texts, seconds = len(list(texts)), time.perf_counter() - began
    print(f"{Path(path).name:16} {n_texts:6,} texts {seconds:5.1f} s {megabytes('VmHWM') - before:5,.0f} MB")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        for n in (100_000, 1_000_000):
            row = np.arange(n)
            table = pd.DataFrame({"item": row // 20, "zone": row % 20, "word": [f"word{i % 9973}" for i in row]})
            for suffix in ("csv", "jsonl", "parquet", "xlsx"):
                write_file(table, path := Path(folder, f"{n}.{suffix}"))
                subprocess.run([sys.executable, __file__, path], check=True)
