"""Tell whether a folder that `logprobe.train` has written to holds a trained model yet."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from logprobe.core.errors import LogprobeError, warn
from logprobe.io.migrations import DAMAGED_MANIFEST, TRAINING

MANIFEST, CHECKPOINT, METRICS, WEIGHTS = "training.json", "checkpoint.safetensors", "metrics.jsonl", "model.safetensors"
BEST_SO_FAR = "best-so-far"  # the folder that holds the model until its run has finished
OLD_TOKENS = "tokens"  # the folder in which formats 1 and 2 kept the text


def model_folder(run: Path) -> Path:
    """Return where a run keeps its best model."""
    return run if (run / WEIGHTS).exists() else run / BEST_SO_FAR


def kept_row(history: list[dict[str, Any]], version: int) -> dict[str, Any]:
    """Return the row of metrics whose weights are kept. Formats 1 and 2 may prefer the untrained ones."""
    validated = [row for row in history if row["validation_loss"] is not None]
    if version >= 3:
        validated = validated[1:] or validated
    return min(validated, key=lambda row: row["validation_loss"], default={"step": 0})


def check_trained(name: str) -> None:
    """Refuse the folder of an unfinished run. Its best model so far opens, once that has learned anything."""
    folder = Path(name).expanduser()
    run = folder.parent if folder.name == BEST_SO_FAR else folder
    try:
        manifest = TRAINING.read(run / MANIFEST)
        version, steps = manifest["version"], manifest["plan"]["steps"]
        if version >= 3 and (folder / WEIGHTS).exists() and folder == run:
            return
        history = []
        if (run / CHECKPOINT).exists():
            with safe_open(run / CHECKPOINT, "numpy") as checkpoint:
                history = json.loads(checkpoint.metadata()["history"])
        elif (run / METRICS).exists() or not (version >= 3 or (run / OLD_TOKENS).exists()):
            return  # the checkpoint was deleted, as it may be to share the model
        step = history[-1]["step"] if history else 0
        kept = kept_row(history, version)["step"]
    except (*DAMAGED_MANIFEST, SafetensorError, LogprobeError):
        return  # it is no run, or the model's own files will tell what is wrong
    is_model = (folder / WEIGHTS).exists()
    if step == steps and is_model:
        return
    unfinished = f"The training run in {run} has not finished: it is at step {step:,} of {steps:,}"
    if not kept:
        wording = f"{unfinished}, and its model is untrained. Run its command again to continue it."
        raise LogprobeError(wording, kind="unfinished training")
    if not is_model:
        raise LogprobeError(
            f"{unfinished}. Run its command again to continue it. "
            f"Its model of step {kept:,} is in {run / BEST_SO_FAR}.",
            kind="unfinished training",
        )
    if folder == run:
        warn(f"{unfinished}. This is its model of step {kept:,}.", kind="unfinished training")
