"""The files that a model is read from."""

import hashlib
import os
import re
from pathlib import Path

from logprobe.core.errors import LogprobeError
from logprobe.engine.identity import digest_of
from logprobe.engine.remembered import remembered
from logprobe.io.writing.ledger import note_input

_OF_A_MODEL = re.compile(
    r"(\w*config|tokenizer|vocab|merges|special_tokens_map|added_tokens|tekken)\.(json|txt)"
    r"|.*\.(safetensors|bin|index\.json|model|spm|tiktoken|codes|jinja|py)"
)


def existing(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise LogprobeError(f"There is no file {name}. Check the path.")
    note_input(path)
    return path


def note_model_files(name: str) -> None:
    """Keep outputs from replacing the files of a model's or a tokenizer's folder. Others may lie beside them."""
    if os.path.isdir(name):
        for file in Path(name).glob("*"):
            if _OF_A_MODEL.fullmatch(file.name):
                note_input(file)


def digest_of_files(paths: list[Path]) -> str:
    """Of all their bytes. A file is read again only once its size or its times have changed."""
    return digest_of(list(map(_digest, paths)))


def _digest(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    note_input(path)
    status = path.stat()
    return str(remembered([str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns], read))
