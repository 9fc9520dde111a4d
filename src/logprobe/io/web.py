"""A file on a web server, as the bytes that it sends to a client that unpacks nothing.

fsspec's reader asks for the size and for the content in ways that a server may answer differently, and takes a short
reply for the file's end.
"""

import base64
import tempfile
import threading
import time
import urllib.request
from collections import OrderedDict
from collections.abc import Callable
from http.client import HTTPException
from itertools import count
from typing import IO, Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit

from logprobe.io.compression import CHUNK_BYTES
from logprobe.io.retries import may_pass, wait_after

Result = TypeVar("Result")

_TIMEOUT = 60  # seconds
_MOST_COPIES = 4
_STAMPS = ("ETag", "Last-Modified")

_copies: OrderedDict[str, IO[bytes]] = OrderedDict()  # of files whose servers send no parts
_turn = threading.RLock()


class Changed(Exception):
    def __str__(self) -> str:
        return "it changed on the server while it was being read"


def described(url: str) -> tuple[int, str | None]:
    """The size and the stamp. A signed address may allow nothing but GET."""

    def ask() -> tuple[int | None, str | None]:
        try:
            with _get(url, "0-0") as reply:
                return _size(reply), _stamp(reply)
        except HTTPError as error:
            if error.code == 416:  # it has no first byte
                return 0, None
            raise

    with _turn:
        _copies.pop(url, None)
    size, stamp = _patiently(ask)
    if size is None:
        with _turn:
            size = _copy(url, None, stamp).seek(0, 2)
    return size, stamp


class WebFile:
    """One reply serves as long as reading goes straight on, and a cut connection is taken up where it broke off."""

    def __init__(self, url: str, size: int, stamp: str | None) -> None:
        self._url = url
        self._size = size
        self._stamp = stamp
        self._position = 0
        self._reply: Any = None
        self._copy = _copies.get(url)

    def seek(self, position: int) -> None:
        if position != self._position:
            self.close()
        self._position = position

    def read(self, size: int) -> bytes:
        if self._position >= self._size:
            return b""
        data = _patiently(lambda: self._from_reply(size)) if self._copy is None else None
        if data is None:
            with _turn:
                self._copy = self._copy or _copy(self._url, self._size, self._stamp)
                self._copy.seek(self._position)
                data = self._copy.read(size)
        self._position += len(data)
        return data

    def close(self) -> None:
        if self._reply is not None:
            self._reply.close()
        self._reply = None

    def _from_reply(self, size: int) -> bytes | None:
        """None if the server sends no parts."""
        reply = self._reply or _get(self._url, f"{self._position}-")
        self._reply = None  # until it has proved good
        if not reply.headers.get("Content-Range") or reply.status != 206:
            reply.close()
            return None
        _check(reply, self._size, self._stamp)
        if not (data := reply.read(size)):
            raise ConnectionError(f"the connection was cut after {self._position:,} of {self._size:,} bytes")
        self._reply = reply
        return bytes(data)


def _copy(url: str, size: int | None, stamp: str | None) -> IO[bytes]:
    def download() -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115, it is closed with its last reader
        with _get(url, None) as reply:
            _check(reply, size, stamp)
            while chunk := reply.read(CHUNK_BYTES):
                file.write(chunk)
        if (expected := size or _size(reply)) not in (None, file.tell()):
            raise ConnectionError(f"the connection was cut after {file.tell():,} of {expected:,} bytes")
        return file

    if url not in _copies:
        _copies[url] = _patiently(download)
        if len(_copies) > _MOST_COPIES:
            _copies.popitem(last=False)
    return _copies[url]


def _get(url: str, byte_range: str | None) -> Any:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    address = quote(parts._replace(netloc=host, fragment="").geturl(), safe="%/:=&?~+!$,;'@()*[]")
    request = urllib.request.Request(address, headers={"Accept-Encoding": "identity", "User-Agent": "logprobe"})
    if byte_range is not None:
        request.add_header("Range", f"bytes={byte_range}")
    if login:  # which a redirect doesn't pass on
        pair = unquote(login if ":" in login else f"{login}:")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair.encode()).decode()}")
    return urllib.request.urlopen(request, timeout=_TIMEOUT)


def _patiently(ask: Callable[[], Result]) -> Result:
    for attempt in count(1):
        try:
            return ask()
        except HTTPError as error:
            wait = wait_after(attempt, error.headers.get("Retry-After", "")) if may_pass(error.code) else None
            error.close()
            if error.code == 404:
                raise FileNotFoundError from None
            if wait is None:
                raise
        except (OSError, HTTPException) as error:
            is_cut = isinstance(getattr(error, "reason", error), ConnectionError | TimeoutError | HTTPException)
            is_refused = isinstance(getattr(error, "reason", None), ConnectionRefusedError)
            if not is_cut or (is_refused and attempt > 1) or (wait := wait_after(attempt)) is None:
                raise
        time.sleep(wait)
    raise AssertionError


def _check(reply: Any, size: int | None, stamp: str | None) -> None:
    if _stamp(reply) != stamp or (size is not None and _size(reply) not in (None, size)):
        raise Changed


def _size(reply: Any) -> int | None:
    stated = reply.headers.get("Content-Length", "")
    if reply.status == 206:
        stated = reply.headers.get("Content-Range", "").rpartition("/")[2]
    return int(stated) if stated.isdecimal() else None


def _stamp(reply: Any) -> str | None:
    return next(filter(None, map(reply.headers.get, _STAMPS)), None)
