"""Saved scores: a folder of Parquet tables and a manifest. docs/output.md describes the format."""

import json
import math
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from logprobe.errors import LogprobeError, first_line
from logprobe.files.versions import read_versioned
from logprobe.files.writing.atomic import check_creatable, replacing_folder
from logprobe.files.writing.parquet import read_parquet, store_parquet

FORMAT, VERSION, MANIFEST = "logprobe.scores", 2, "scores.json"
_FIRST_TABLES = ("tokens", "words", "texts", "rows", "regions")  # those of version 1
_TABLES = (*_FIRST_TABLES, "turns", "contexts", "layers", "predictions")

Stored = tuple[dict[str, pd.DataFrame], dict[str, Any], dict[str, Any]]  # tables, summary, settings


def check_folder(folder: Path) -> None:
    """Fail now if scores can't be saved there. Only earlier scores are ever replaced."""
    is_empty = folder.is_dir() and not any(folder.iterdir())
    if folder.exists() and not is_empty and not _holds_scores(folder):
        raise LogprobeError(f"{folder} exists and doesn't hold saved scores. Choose a new or empty folder.")
    if Path.cwd().is_relative_to(folder.resolve()):  # it would be swapped for a new one under the user's feet
        raise LogprobeError(f"{folder} is or holds the working folder. Choose one inside it, such as run.")
    check_creatable(folder)


def save(folder: Path, tables: dict[str, pd.DataFrame], summary: dict[str, Any], settings: dict[str, Any]) -> None:
    check_folder(folder)
    # JSON has no infinity.
    infinite = {key: str(v) for key, v in summary.items() if isinstance(v, float) and math.isinf(v)}
    fits_first_version = tables.keys() <= set(_FIRST_TABLES)  # then the first release can open them too
    manifest = {
        "format": FORMAT,
        "version": 1 if fits_first_version else VERSION,
        "tables": {name: len(frame) for name, frame in tables.items()},
        "settings": settings,
        "summary": summary | infinite,
    }
    with replacing_folder(folder, ours={MANIFEST, *(f"{name}.parquet" for name in _TABLES)}) as temporary:
        for name, frame in tables.items():
            with (temporary / f"{name}.parquet").open("wb") as file:
                store_parquet(frame, file)
        (temporary / MANIFEST).write_text(json.dumps(manifest, indent=2, default=str) + "\n")


def load(folder: Path, only: Any = _TABLES) -> Stored:
    if not (folder / MANIFEST).is_file():
        raise LogprobeError(f"{folder} holds no saved scores. Give a folder that scores were saved to.")
    try:
        manifest = read_versioned(folder / MANIFEST, FORMAT, VERSION)
        sizes = {name: size for name, size in manifest["tables"].items() if name in only or name not in _TABLES}
        tables = {name: read_parquet(folder / f"{name}.parquet") for name in _TABLES if name in sizes}
        if {name: len(frame) for name, frame in tables.items()} != sizes:
            raise ValueError("a table has lost or gained rows")
        infinite = {key: float(v) for key, v in manifest["summary"].items() if v in ("inf", "-inf")}
        return tables, manifest["summary"] | infinite, manifest["settings"]
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise LogprobeError(
            f"The scores in {folder} are damaged ({first_line(error)}). Copy the whole folder again, or score again."
        ) from error


def _holds_scores(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / MANIFEST).read_bytes())["format"] == FORMAT)
    except (OSError, ValueError, KeyError, TypeError):
        return False
