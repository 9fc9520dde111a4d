"""Where a filtering keeps its unfinished work: beside its output, so that the same call goes on from there."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from logprobe.core.errors import LogprobeError
from logprobe.corpus.filtering.rules import Rules
from logprobe.corpus.scored import Scored
from logprobe.io.writing.atomic import explain_write_errors
from logprobe.io.writing.claims import claim
from logprobe.version import __version__


@dataclass(frozen=True)
class Workspace:
    """Its folder is named for the run and the rules, so that no other filtering ever takes its files."""

    folder: Path

    @property
    def facts(self) -> Path:
        return self.folder / "facts"

    @property
    def pieces(self) -> Path:
        return self.folder / "pieces"

    @property
    def kept(self) -> Path:
        """It becomes the output."""
        return self.folder / "kept"

    @property
    def is_delivered(self) -> bool:
        return self.pieces.exists() and not self.kept.exists()

    def deliver(self, output: Path) -> None:
        target = output.resolve()
        with explain_write_errors(output):
            if target.exists():
                target.rmdir()
            self.kept.rename(target)


def workspace_of(scored: Scored, rules: Rules, output: Path) -> Workspace:
    key = hashlib.sha256(repr((__version__, scored.manifest.id, scored.counts, rules)).encode()).hexdigest()
    target = output.resolve()
    return Workspace(target.with_name(f".{target.name}.unfinished") / f"filter-{key[:16]}")


@contextmanager
def working(scored: Scored, rules: Rules, output: Path | None) -> Iterator[Workspace]:
    """It is removed at the end, and after an error that came before any copying."""
    if output is None:
        with TemporaryDirectory(prefix="logprobe-") as temporary:
            yield Workspace(Path(temporary))
        return
    workspace = workspace_of(scored, rules, output)
    home = workspace.folder.parent
    try:
        with claim(home, home / "lock", workspace.folder, "an unfinished filtering", _is_ours):
            if workspace.is_delivered and not (output.exists() and any(output.iterdir())):
                shutil.rmtree(workspace.folder)
            for other in set(home.glob("filter-*")) - {workspace.folder}:
                shutil.rmtree(other, ignore_errors=True)
            try:
                yield workspace
            except LogprobeError as error:
                if workspace.pieces.exists():
                    raise LogprobeError(
                        f"{error} What is copied stays in {home}, and the same command resumes."
                    ) from error
                shutil.rmtree(workspace.folder, ignore_errors=True)
                raise
            shutil.rmtree(workspace.folder, ignore_errors=True)
    finally:
        if home.is_dir() and not any(home.iterdir()):
            home.rmdir()


def _is_ours(path: Path) -> bool:
    return path.name == "lock" or path.name.startswith("filter-")
