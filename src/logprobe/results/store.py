"""Saved scores: a folder of Parquet tables and a manifest. docs/output.md describes the format."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from logprobe.core.errors import LogprobeError, first_line
from logprobe.io.versions import read_versioned
from logprobe.io.writing.atomic import check_creatable, check_unprotected, replacing_files
from logprobe.io.writing.ledger import check_unread
from logprobe.io.writing.parquet import is_from_elsewhere, read_parquet, store_parquet
from logprobe.io.writing.runs import SCORES_FORMAT, SCORES_MANIFEST, saved_files

FORMAT, VERSION, MANIFEST = SCORES_FORMAT, 2, SCORES_MANIFEST
_FIRST_TABLES = ("tokens", "words", "texts", "rows", "regions")  # those of version 1
_TABLES = (*_FIRST_TABLES, "turns", "contexts", "layers", "predictions")

Stored = tuple[dict[str, pd.DataFrame], dict[str, Any], dict[str, Any]]  # tables, summary, settings


def check_folder(folder: Path, tables: Iterable[str]) -> tuple[list[str], list[str]]:
    """Fail now if these tables can't be saved there. Return the names of the files that will go, and that will come.

    Only the files of earlier scores are ever replaced.
    """
    saved = saved_files(folder)
    is_empty = folder.is_dir() and all(path.match(".saving.*.tmp") for path in folder.iterdir())
    if folder.exists() and not is_empty and not saved:
        raise LogprobeError(f"{folder} exists and doesn't hold saved scores. Choose a new or empty folder.")
    old = [name for name in _files(_TABLES) if name in saved and (folder / name).is_file()]
    old = [name for name in old if not is_from_elsewhere(folder / name)]
    new = _files(tables)
    for name in new:
        if name not in old and os.path.lexists(folder / name):
            raise LogprobeError(
                f"{folder / name} was not saved by logprobe, and a table of that name would replace it. "
                "Move it away, or choose another folder."
            )
    for path in [folder, *(folder / name for name in old)]:
        check_unread(path, "the folder")
        check_unprotected(path)
    check_creatable(folder / MANIFEST if folder.exists() else folder)
    return old, new


def save(folder: Path, tables: dict[str, pd.DataFrame], summary: dict[str, Any], settings: dict[str, Any]) -> None:
    old, new = check_folder(folder, tables)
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
    with replacing_files(folder, old, new) as temporary:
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


def _files(tables: Iterable[str]) -> list[str]:
    return [MANIFEST, *(f"{name}.parquet" for name in tables)]
