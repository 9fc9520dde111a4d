"""A run's folder: the best model as transformers saves it, and beside it what the run needs to go on."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.torch.pretrained import no_progress_bars
from logprobe.engine.training_runs import BEST_SO_FAR, MANIFEST, OLD_TOKENS, WEIGHTS, model_folder
from logprobe.io.versions import read_versioned
from logprobe.io.writing.claims import claim
from logprobe.lab.training.settings import Settings, with_preset_sizes
from logprobe.version import __version__

FORMAT, VERSION = "logprobe.training", 3
CONFIG, PLOT = "config.json", "loss.png"
_LOCK = ".training.lock"
_TEMPORARY = re.compile(r"\.training\.\w{8}\.tmp|\..+\.[0-9a-f]{8}\.tmp|\.tmp[0-9A-Za-z]{6}")  # the last: safetensors'


@dataclass(frozen=True)
class Schedule:
    """What the settings came to, for this text and this model."""

    steps: int
    eval_every: int
    context_length: int
    batch_size: int
    mask_probability: float | None  # None unless the model is masked
    answers: Sequence[str] = ()  # the parts of which only answers count: "training", "held_out"

    def validates_at(self, step: int) -> bool:
        return step % self.eval_every == 0 or step == self.steps


@dataclass(frozen=True)
class Manifest:
    settings: dict[str, Any]
    text_sha256: str
    schedule: Schedule
    validation_sha256: str | None
    version: int = VERSION


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    def is_leftover(path: Path) -> bool:
        return _is_temporary(path) or path.name == _LOCK

    with claim(folder, folder / _LOCK, folder / MANIFEST, "a training run", is_leftover):
        for file in filter(_is_temporary, folder.iterdir()):  # what a killed run left
            if file.is_dir():
                shutil.rmtree(file)
            else:
                file.unlink()
        yield


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A temporary folder inside the run's, from which files can be moved into place in one step."""
    with explained(folder), tempfile.TemporaryDirectory(".tmp", ".training.", folder) as name:
        yield Path(name)


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, LogprobeError) as error:
        cause = error.__cause__ if isinstance(error, LogprobeError) else error
        if not isinstance(cause, OSError | SafetensorError) or str(error).startswith("Can't read"):
            raise
        raise LogprobeError(
            f"Can't write in {folder}: {getattr(cause, 'strerror', None) or first_line(cause)}. "
            "Make room there, and run the same command again: it goes on from the last checkpoint."
        ) from error


def publish(path: Path, folder: Path) -> None:
    """Move a finished file or folder into place, once it is on the disk."""
    files = path.iterdir() if path.is_dir() else [path]
    for file in files:
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
    if path.is_dir():
        shutil.rmtree(folder / path.name, ignore_errors=True)
    path.replace(folder / path.name)


def save_module(module: Any, folder: Path) -> None:
    """In one file, so that one rename replaces it."""
    with no_progress_bars():
        module.save_pretrained(folder, max_shard_size=2**60)
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors lets only the owner read


def keep_as_best(module: Any, folder: Path) -> None:
    with scratch(folder) as place:
        save_module(module, place)
        publish(place / WEIGHTS, model_folder(folder))


def finish(folder: Path) -> None:
    """Move the best model up into the run's folder. The weights go first, and tell a later call to move the rest."""
    best = folder / BEST_SO_FAR
    if best.is_dir():
        with explained(folder):
            for file in sorted(best.iterdir(), key=lambda file: (file.name != WEIGHTS, file.name == CONFIG)):
                file.replace(folder / file.name)
            best.rmdir()


def remove_old_tokens(folder: Path) -> None:
    """Formats 1 and 2 kept the whole text in the folder, as tokens."""
    for part in ("training", "held_out"):
        for suffix in ("ids", "bounds", "answers", "starts"):
            (folder / OLD_TOKENS / f"{part}.{suffix}").unlink(missing_ok=True)
    with suppress(OSError):  # it is gone, or holds files of the user's
        (folder / OLD_TOKENS).rmdir()


def write_manifest(path: Path, manifest: Manifest) -> None:
    header = {"format": FORMAT, "version": VERSION, "logprobe": __version__, "missing_cells": "left out"}
    header["reading"] = "as meant"
    body = {
        "settings": manifest.settings,
        "text_sha256": manifest.text_sha256,
        "validation_sha256": manifest.validation_sha256,
        "plan": asdict(manifest.schedule),
    }
    path.write_text(json.dumps(header | body, indent=2) + "\n")


def read_manifest(folder: Path) -> Manifest:
    try:
        stored = read_versioned(folder / MANIFEST, FORMAT, VERSION)
        schedule = Schedule(**{"batch_size": stored["settings"]["batch_size"]} | stored["plan"])
        validation = stored.get("validation_sha256")
        return Manifest(dict(stored["settings"]), stored["text_sha256"], schedule, validation, stored["version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LogprobeError(
            f"Can't read {folder / MANIFEST} ({first_line(error)}). Copy it again, or choose a new folder."
        ) from error


def began_without(folder: Path, key: str) -> bool:
    """Whether the folder holds a run that is older than a change to the reading, which a key of the manifest marks.

    Without "missing_cells", R's NA is a word of its text. Without "reading", nothing was trimmed or inferred. Read
    otherwise, it would be other text.
    """
    try:
        return key not in read_versioned(folder / MANIFEST, FORMAT, VERSION)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def is_of_version_1(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and read_manifest(folder).version == 1


def as_stored(settings: Settings) -> dict[str, Any]:
    """Return the settings for the manifest, which is shared with the model and so holds no path of this machine."""
    stored = asdict(settings)
    for name in ("from_model", "tokenizer"):
        if os.path.isabs(path := stored[name] or ""):
            stored[name] = f"{Path(path).name} (sha256:{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]})"
    return stored


def check_same_run(
    folder: Path, manifest: Manifest, settings: Settings, digests: tuple[str, str | None] | None = None
) -> None:
    """`digests` are those of the text and of the validation text, once they have been read."""

    def shown(value: object) -> str:
        return "unset" if value is None else str(value)

    given = as_stored(settings) if manifest.version >= 3 else asdict(with_preset_sizes(settings))
    differences = [
        f"{name} {shown(manifest.settings[name])}, not {shown(value)}"
        for name, value in given.items()
        if manifest.settings.get(name, value) != value
    ]
    if digests and digests[0] != manifest.text_sha256:
        differences.append("other text")
    if digests and digests[1] != manifest.validation_sha256:
        differences.append("other validation text" if manifest.validation_sha256 else "no validation text of its own")
    if differences:
        hint = ""
        if digests and began_without(folder, "reading"):
            hint = " It began on untrimmed text: if you take strings out of logprobe.read, give that as_typed=True."
        raise LogprobeError(
            f"{folder} holds another run, with {'; '.join(differences)}. Repeat its command to continue it, or "
            f"choose a new folder. To train its model further, add from_model={model_folder(folder)}.{hint}"
        )


def _is_temporary(path: Path) -> bool:
    return _TEMPORARY.fullmatch(path.name) is not None
