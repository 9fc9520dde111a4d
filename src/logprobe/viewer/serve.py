"""Listen on an address, and run an app there until the user stops it."""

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

USUAL_PORT = 7350


def listen(host: str, port: int | None) -> socket.socket:
    """Without a port, the usual one, or any that is free if it is taken."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    wanted = USUAL_PORT if port is None else port
    try:
        return socket.create_server((host, wanted), family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return listen(host, 0)
        raise LogprobeError(
            f"Can't listen on {host}, port {port or USUAL_PORT}: {error.strerror}. Choose another --port or --host."
        ) from error


def serve(app: FastAPI, listener: socket.socket, token: str, browser: bool) -> None:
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
    """Every account can read a browser's command line, so it is given a private file that leads to the address."""
    with TemporaryDirectory(prefix="logprobe-view-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "open.html")
        path.touch(0o600)
        target = html.escape(address)
        path.write_text(
            f'<!doctype html><meta http-equiv="refresh" content="0;url={target}"><a href="{target}">Open the viewer</a>'
        )
        threading.Thread(target=webbrowser.open, args=(path.as_uri(),), daemon=True).start()
        yield
