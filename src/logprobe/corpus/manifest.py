"""The manifest: all that decides what the shards hold. docs/corpus.md describes the format."""

import base64
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from logprobe.core.errors import LogprobeError, first_line
from logprobe.corpus.documents import Field
from logprobe.corpus.released import migrated
from logprobe.io.names import SIDE_FOLDER, is_local, without_secrets
from logprobe.io.options import ReadOptions
from logprobe.io.record import Layout
from logprobe.io.sources import Source
from logprobe.io.versions import read_versioned
from logprobe.io.writing.atomic import write_text

FORMAT, VERSION = "logprobe.corpus", 3
_READING = ("sheet", "split", "encoding", "delimiter", "quoting", "header_row", "max_bytes", "as_typed")


class Piece(NamedTuple):
    """A run of one file's records, all in one shard."""

    shard: int
    text_id: int  # of its first record, as are the next three
    row: int
    offset: int
    line: int
    n_records: int
    n_bytes: int


@dataclass(frozen=True)
class Input:
    source: Source
    relative: str | None  # a local file's path from the output folder, so that the two can move together
    sha256: str
    layout: Layout
    field: Field
    pieces: list[Piece]
    contexts: list[Field]

    @property
    def n_records(self) -> int:
        return sum(piece.n_records for piece in self.pieces)

    def places(self, folder: Path) -> list[str]:
        """Where the file may be now, the likelier first."""
        moved = [os.path.normpath(folder.resolve() / self.relative)] if self.relative else []
        return [*moved, self.source.url]


@dataclass(frozen=True)
class Manifest:
    id: str  # every shard carries it
    model: dict[str, Any]
    settings: dict[str, Any]
    reading: ReadOptions
    schema: pa.Schema  # of the user's columns
    columns: dict[str, str]  # what each of ours is called beside those
    versions: dict[str, str]
    inputs: list[Input]
    version: int = VERSION

    @property
    def column(self) -> str:
        return self.reading.named[0]

    def shards(self) -> list[list[tuple[Input, Piece]]]:
        shards: dict[int, list[tuple[Input, Piece]]] = {}
        for each in self.inputs:
            for piece in each.pieces:
                shards.setdefault(piece.shard, []).append((each, piece))
        return list(shards.values())


def reading_of(column: str, context_fields: Sequence[str] = (), **options: Any) -> ReadOptions:
    if not isinstance(column, str):
        raise LogprobeError(f"column must be one name, not {column!r}. Score each column into a folder of its own.")
    return ReadOptions((column, *context_fields), may_be_plain=True, **options).checked()


def options_of(reading: ReadOptions) -> dict[str, Any]:
    return {"column": reading.named[0]} | {name: getattr(reading, name) for name in _READING}


def manifest_path(folder: Path) -> Path:
    return folder / SIDE_FOLDER / "manifest.json"


def relative_path(url: str, folder: Path) -> str | None:
    same_drive = is_local(url) and Path(url).drive == folder.resolve().drive
    return os.path.relpath(url, folder.resolve()) if same_drive else None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    schema = base64.b64encode(manifest.schema.serialize().to_pybytes()).decode()
    fields = {"format": FORMAT, "version": VERSION} | asdict(replace(manifest, schema=schema, inputs=[]))
    fields["reading"] = options_of(manifest.reading) | {"context_fields": manifest.reading.named[1:]}
    head = json.dumps(fields, indent=2).removesuffix("]\n}")
    inputs = ",\n".join(f"    {json.dumps(_stored(each))}" for each in manifest.inputs)  # a line each
    write_text(manifest_path(folder), f"{head}\n{inputs}\n  ]\n}}\n")


def read_manifest(folder: Path) -> Manifest:
    path = manifest_path(folder)
    if not path.is_file():
        raise LogprobeError(f"{folder} holds no scored corpus. Give a folder that `logprobe corpus` wrote.")
    try:
        stored = read_versioned(path, FORMAT, VERSION)
        if stored["version"] == 1:
            stored = migrated(stored)
        if stored["version"] < 3:  # whose texts were not trimmed
            stored["reading"]["as_typed"] = stored["settings"]["as_typed"] = True
        return Manifest(
            version=stored["version"],
            id=stored["id"],
            model=stored["model"],
            settings=stored["settings"],
            reading=reading_of(**stored["reading"]),
            schema=pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored["schema"]))),
            columns=stored["columns"],
            versions=stored["versions"],
            inputs=[_input(**each) for each in stored["inputs"]],
        )
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise LogprobeError(
            f"{path} is damaged ({first_line(error)}). Copy it again, or score into a new folder."
        ) from error


def _stored(each: Input) -> dict[str, Any]:
    """Of the layout, what differs from the defaults."""
    usual = asdict(Layout("text"))
    layout = asdict(replace(each.layout, notes=()))
    own = {name: value for name, value in layout.items() if name == "format" or value != usual[name]}
    source = replace(each.source, url=without_secrets(each.source.url))
    return asdict(replace(each, source=source)) | {"layout": own}


def _input(
    source: Any, relative: str | None, sha256: str, layout: Any, field: Any, pieces: Any, contexts: Any = ()
) -> Input:
    layout = {name: tuple(value) if isinstance(value, list) else value for name, value in layout.items()}
    layout.pop("hides_formats", None)  # which version 2 has
    pieces = [Piece(*piece) for piece in pieces]
    return Input(Source(**source), relative, sha256, Layout(**layout), tuple(field), pieces, list(map(tuple, contexts)))
