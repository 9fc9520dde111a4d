"""Runs in versions 1 and 2 of the format. They keep the files, and the reading of each, that they began with."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logprobe.core.errors import warn
from logprobe.io.finding import is_about_folder, is_data
from logprobe.io.names import ARROW_SUFFIXES, RECORD_SUFFIXES, WORKBOOK_SUFFIXES, is_local, suffix_of
from logprobe.io.reader import read_records

if TYPE_CHECKING:
    from logprobe.corpus.manifest import Manifest


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored manifest, in the shape of the present version."""
    encoding = stored["reading"]["encoding"] or "utf-8"
    for each in stored["inputs"]:
        layout = each["layout"]
        each["field"] = [layout.pop("column")]
        layout["encoding"] = encoding
        if layout["format"] in ("text", "parquet"):
            layout["header"] = each["field"]
    return stored


def was_input(manifest: "Manifest", folder: Path) -> Callable[[str], bool]:
    """Return a test that leaves out the files which the run's version passed over, and which would now be refused.

    Those are FASTA and WET files, texts beside tables and workbooks beside texts; and in version 1 all workbooks, Arrow
    files and linked folders.
    """
    known = {place for each in manifest.inputs for place in each.places(folder)}
    folders = {parent for place in known for parent in Path(place).parents}
    kinds = set(map(suffix_of, known))
    if manifest.version == 1:
        passed_over = {".txt", *RECORD_SUFFIXES, *WORKBOOK_SUFFIXES, *ARROW_SUFFIXES} - kinds
    else:
        passed_over = {".txt", *RECORD_SUFFIXES, *WORKBOOK_SUFFIXES * (kinds == {".txt"})} - kinds

    def is_input(path: str) -> bool:
        url = os.path.abspath(path) if is_local(path) else path
        is_linked = any(parent.is_symlink() for parent in Path(url).parents if parent not in folders)
        if url in known or not is_data(path):
            return url in known
        if not ((is_linked and manifest.version == 1) or suffix_of(url) in passed_over):
            return True
        if is_about_folder(path):
            return False
        warn(f"{path} was not among the inputs when this run began, and stays out. Score it into a new folder.")
        return False

    return is_input


def note_lost_records(manifest: "Manifest") -> None:
    """Version 1 could merge the rows of a tsv file, and stop early in a bz2 or xz file."""
    for each in manifest.inputs:
        layout = each.layout
        if layout.compression not in ("bz2", "xz") and not (layout.delimiter == "\t" and layout.quoted):
            continue
        n_now = sum(1 for _ in read_records(each.source, manifest.reading)[1])
        if n_now > each.n_records:
            warn(
                f"{each.source.name} has {n_now:,} records, and the release that began this run found "
                f"{each.n_records:,}. The run keeps that reading. To get them all, score the file into a new folder."
            )
