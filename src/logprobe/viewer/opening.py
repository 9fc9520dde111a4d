"""What `logprobe view` makes of the path that it is given."""

import re
from pathlib import Path

from fastapi import FastAPI

from logprobe.core.errors import LogprobeError
from logprobe.viewer.app import live_app
from logprobe.viewer.guard import Guard
from logprobe.viewer.settings import Settings

_OUR_PAGE = b"""<meta http-equiv="Content-Security-Policy" content="default-src 'none';"""
_HOW = "--save run, then open that with: logprobe view run"


def app_for(source: str | None, text: str | None, settings: Settings, guard: Guard) -> FastAPI:
    """Saved scores and API replies are shown as they are. Any other file is a text to start with."""
    if source is None:
        return live_app(settings, guard, text)
    from logprobe.results import replies  # pandas takes a while to import, and an empty page needn't wait
    from logprobe.viewer.saved import saved_app

    path = Path(source).expanduser()
    if path.is_dir() or (path.is_file() and replies.is_reply(path)):
        return saved_app(path, settings.look, guard)
    if path.is_file():
        _refuse_results(path)
    return live_app(settings, guard, _text_of(source))


def _refuse_results(path: Path) -> None:
    from logprobe.io.options import ReadOptions
    from logprobe.io.reader import read_records
    from logprobe.io.sources import explain_read_errors, source_at

    with explain_read_errors(str(path)), path.open("rb") as file:
        if _OUR_PAGE in file.read(300):
            raise LogprobeError(
                f"{path} is a finished page, which needs no viewer. Open {path.resolve().as_uri()} in a browser."
            )
    layout, records = read_records(source_at(str(path), str(path)), ReadOptions())
    first = next(records, None)
    records.close()
    names = [*layout.header, *(first.cells if first and isinstance(first.cells, dict) else ())]
    if all(any(str(name).endswith(ours) for name in names) for ours in ("text_id", "logprob")):
        raise LogprobeError(
            f"{path} is one table of scores, and the viewer needs all of a run. Score the texts again with {_HOW}"
        )


def _text_of(source: str) -> str:
    from logprobe.inputs.read import read

    try:
        return "\n".join(map(str, read(source)))
    except LogprobeError as error:
        if not re.search(r"\b[a-z_]+=", str(error)):
            raise
        # It asks for an option of reading, which `score` has and `view` lacks.
        raise LogprobeError(f"{error} That option is for logprobe score: run it on {source} with {_HOW}") from error
