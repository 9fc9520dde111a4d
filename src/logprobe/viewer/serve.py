"""Choose the app for what `logprobe view` is given, and serve it until the user stops it."""

import errno
import html
import logging
import socket
import sys
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI

from logprobe.core.errors import LogprobeError
from logprobe.io.names import SIDE_FOLDER
from logprobe.viewer.app import Guard, live_app
from logprobe.viewer.options import ViewerOptions

_USUAL_PORT = 7350
_OUR_PAGE = b"""<meta http-equiv="Content-Security-Policy" content="default-src 'none';"""
_HOW = "--save run, then open that with: logprobe view run"


def app_for(source: str | None, text: str | None, options: ViewerOptions, guard: Guard) -> FastAPI:
    """Return the app that shows a saved result, a corpus run or an API's replies. Any other file is a text."""
    if source is None:
        return live_app(options, guard, text)
    from logprobe.opening import is_calibration
    from logprobe.results import replies  # pandas takes a while to import, and an empty page needn't wait
    from logprobe.viewer.saved import saved_app

    path = Path(source).expanduser()
    if (path / SIDE_FOLDER).is_dir():
        from logprobe.viewer.corpus import corpus_app

        return corpus_app(path, options.look, guard)
    if path.is_dir() or is_calibration(path) or (path.is_file() and replies.is_reply(path)):
        return saved_app(path, options.look, guard)
    if path.is_file():
        _refuse_results(path)
    return live_app(options, guard, _read_text(source))


def _refuse_results(path: Path) -> None:
    """Refuse a page or a table that logprobe wrote, which would otherwise be scored as a text."""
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


def _read_text(source: str) -> str:
    from logprobe.inputs.read import read

    try:
        return "\n".join(map(str, read(source)))
    except LogprobeError as error:
        if error.option is None:
            raise
        # It asks for an option of reading, which `score` has and `view` lacks.
        wording = "{cause} That option is for logprobe score: run it on {source} with " + _HOW
        raise LogprobeError(wording, kind=error.kind, option=error.option, cause=error, source=source) from error


def listen(host: str, port: int | None) -> socket.socket:
    """Listen on a port: by default the usual one, or any that is free if that is taken."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    wanted = _USUAL_PORT if port is None else port
    try:
        return socket.create_server((host, wanted), family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return listen(host, 0)
        wording = f"Can't listen on {host}, port {wanted}: {error.strerror}. Choose another --port or --host."
        raise LogprobeError(wording, kind="port in use", option="port") from error


def serve(app: FastAPI, listener: socket.socket, token: str, browser: bool) -> None:
    """Print the address, open it if asked, and run the app."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    address = f"http://{host}:{port}/?token={quote(token)}"
    print(f"The viewer is at {address}  (Ctrl-C stops it)", file=sys.stderr, flush=True)
    # No access log: it would hold the token.
    config = uvicorn.Config(app, log_level="warning", access_log=False, lifespan="off", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)  # stopping cancels what is running
    with _opened_in_browser(address) if browser else nullcontext():
        server.run([listener])


@contextmanager
def _opened_in_browser(address: str) -> Iterator[None]:
    """Open the address through a private file that leads to it, since any account can read a command line."""
    with TemporaryDirectory(prefix="logprobe-view-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "open.html")
        path.touch(0o600)
        target = html.escape(address)
        path.write_text(
            f'<!doctype html><meta http-equiv="refresh" content="0;url={target}"><a href="{target}">Open the viewer</a>'
        )
        threading.Thread(target=webbrowser.open, args=(path.as_uri(),), daemon=True).start()
        yield
