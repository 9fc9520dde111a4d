"""The package as users get it."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import logprobe as lp

ROOT = Path(__file__).parent.parent


def test_a_built_wheel_runs_outside_the_checkout(causal_folder, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", tmp_path / "site", ROOT], check=True)
    assert (tmp_path / "site/logprobe/py.typed").exists()
    script = "import logprobe.cli, sys; assert sys.argv[1] in logprobe.__file__; logprobe.cli.main(sys.argv[2:])"
    command = [sys.executable, "-c", script, tmp_path, "score", "-m", causal_folder, "-t", "Go", "-o", "a.html"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert '"string":"Go"' in (tmp_path / "a.html").read_text()


def test_every_public_name_resolves_to_itself():
    names = [name for name in lp.__all__ if name != "__version__"]
    assert [getattr(lp, name).__name__.removeprefix("logprobe.") for name in names] == names


def test_the_mask_probability_example(masked_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", str(masked_folder)])
    text = runpy.run_path(ROOT / "examples/mask_probability.py")["TEXT"]
    perplexity = lp.score(masked_folder, text, mask_probability=0.2).summary["perplexity"]
    assert f"Pseudo-perplexity: {int(perplexity)}." in capsys.readouterr().out
