"""Run the back end's tests on a device and then the benchmarks, without a network, and print the table for the docs.

Options that it doesn't know go to speed.py, so --blimp, --wikitext, --causal and --masked replace the made-up data.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stand_ins

ROOT = Path(__file__).parent.parent
TESTS = [
    *(f"engine/test_{name}.py" for name in ("families", "kernel", "reduce", "runner", "adapters", "precision")),
    *(f"scoring/test_{name}.py" for name in ("causal", "masked")),
    "bias/test_generate.py",
    "comparing/test_compare.py",
]
ON_A_GPU = [
    ["--shape", "gpt2", "--dtype", "bfloat16", "--full", "--only", "head", "long", "short", "masked"],
    ["--shape", "llama-1b", "--dtype", "bfloat16", "--full", "--only", "head", "long", "short"],
    ["--shape", "llama-1b", "--dtype", "float32", "--full", "--only", "exact"],
]
REHEARSAL = [
    ["--shape", "gpt2", "--pairs", "1", "--tokens", "1600", "--only", "exact", "head", "long", "short", "masked"]
]


def benchmark(options: list[str]) -> tuple[int, list[str]]:
    """Its status, and the lines of its table."""
    table = []
    command = [sys.executable, "-u", ROOT / "benchmarks/speed.py", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith("|"):
                table.append(line.rstrip())
            else:
                print(line, end="", flush=True)
    return process.returncode, table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu rehearses it, on little data")
    args, others = parser.parse_known_args()
    began = time.monotonic()
    os.environ["HF_HUB_OFFLINE"] = "1"
    pytest = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "4", "--device", args.device]
    paths = [ROOT / "tests" / name for name in TESTS]
    statuses = [subprocess.run([*pytest, *paths], env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode]
    lines: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        data = stand_ins.write_all(Path(folder))
        for own in REHEARSAL if args.device == "cpu" else ON_A_GPU:
            status, table = benchmark(["--device", args.device, *data, *own, *others])
            statuses.append(status)
            lines += table[2:] if lines else table
    print("", *lines, "", sep="\n")
    print(f"{'Something failed: see above' if any(statuses) else 'All passed'}, in {time.monotonic() - began:.0f} s.")
    sys.exit(any(statuses))
