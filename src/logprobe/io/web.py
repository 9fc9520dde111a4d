"""A file on a web server, and when to ask a server again.

fsspec's reader asks for the size and for the content in ways that a server may answer differently, and takes a short
reply for the file's end. Here a file is the bytes that the server sends to a client that unpacks nothing.
"""

import logging
import random
import ssl
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from functools import cache
from typing import IO, TypeVar

import httpx

Answer = TypeVar("Answer")

ATTEMPTS = 7
FIRST_WAIT = 0.5  # seconds. It doubles with each attempt.
_LONGEST_WAIT = 300
_TIMEOUT = 60
_MOST_COPIES = 4
_CUT = (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError, ConnectionError)

_copies: OrderedDict[str, IO[bytes]] = OrderedDict()  # of files whose servers send no ranges
_copies_lock = threading.RLock()

# httpx logs the address of each request, and ours may hold a signature. The requests of other code are logged as ever.
_is_our_request = ContextVar("is_our_request", default=False)
logging.getLogger("httpx").addFilter(lambda record: not _is_our_request.get())


def is_retryable(status: int) -> bool:
    return status in (408, 429) or status >= 500


def retry_delay(attempt: int, retry_after: str = "") -> float | None:
    """Return the seconds to wait, or None if it is time to give up. `retry_after` is the header: seconds, or a date."""
    wait = FIRST_WAIT * 2 ** (attempt - 1) * random.uniform(1, 1.25)
    with suppress(ValueError):
        wait = max(wait, parsedate_to_datetime(retry_after).timestamp() - time.time())
    with suppress(ValueError):
        wait = max(wait, float(retry_after))
    return wait if attempt < ATTEMPTS and wait <= _LONGEST_WAIT else None


def describe_file(url: str) -> tuple[int, str | None]:
    """Return a file's size and stamp. It asks for the first byte, since a signed address may allow nothing but GET."""

    def ask() -> tuple[int | None, str | None]:
        with closing(_get(url, "0-0")) as reply:
            return (0, None) if reply.status_code == 416 else (_size(reply), _stamp(reply))

    with _copies_lock:
        _copies.pop(url, None)
    size, stamp = _with_retries(ask)
    if size is None:
        with _copies_lock:
            size = _local_copy(url, None, stamp).seek(0, 2)
    return size, stamp


class WebFile:
    """A file that can seek. One reply serves while reading goes straight on, and a cut one is taken up again."""

    def __init__(self, url: str, size: int, stamp: str | None) -> None:
        self._url = url
        self._size = size
        self._stamp = stamp
        self._position = 0
        self._reply: httpx.Response | None = None
        self._chunks: Iterator[bytes] = iter(())
        self._unread = b""  # of the latest chunk
        self._copy = _copies.get(url)

    def seek(self, position: int) -> None:
        if position != self._position:
            self.close()
        self._position = position

    def read(self, size: int) -> bytes:
        if self._position >= self._size:
            return b""
        if self._copy is None and (self._unread or _with_retries(self._receive)):
            data, self._unread = self._unread[:size], self._unread[size:]
        else:
            with _copies_lock:
                self._copy = self._copy or _local_copy(self._url, self._size, self._stamp)
                self._copy.seek(self._position)
                data = self._copy.read(size)
        self._position += len(data)
        return data

    def close(self) -> None:
        if self._reply is not None:
            self._reply.close()
        self._reply = None
        self._unread = b""

    def _receive(self) -> bool:
        """Wait for the next chunk. Return False if the server sends no ranges."""
        if self._reply is None:
            self._reply = reply = _get(self._url, f"{self._position}-")
            if reply.status_code != 206 or f" {self._position}-" not in reply.headers.get("Content-Range", ""):
                self.close()
                return False
            _check_same_file(reply, self._size, self._stamp)
            self._chunks = reply.iter_raw()
        with suppress(*_CUT):
            self._unread = next(self._chunks, b"")
        if not self._unread:
            self.close()
            raise _cut_after(self._position, self._size)
        return True


def _local_copy(url: str, size: int | None, stamp: str | None) -> IO[bytes]:
    def download() -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115, it is closed with its last reader
        with closing(_get(url)) as reply:
            _check_same_file(reply, size, stamp)
            expected = size or _size(reply)
            with suppress(*_CUT if expected else ()):  # then the count of bytes tells more
                file.writelines(reply.iter_raw())
        if expected is not None and expected != file.tell():
            raise _cut_after(file.tell(), expected)
        return file

    if url not in _copies:
        _copies[url] = _with_retries(download)
        if len(_copies) > _MOST_COPIES:
            _copies.popitem(last=False)
    return _copies[url]


def _with_retries(ask: Callable[[], Answer], attempt: int = 1) -> Answer:
    try:
        return ask()
    except httpx.HTTPStatusError as error:
        reply = error.response
        wait = retry_delay(attempt, reply.headers.get("Retry-After", ""))
        if wait is None or not is_retryable(reply.status_code):
            raise
    except _CUT as error:
        wait = retry_delay(attempt)
        if wait is None or (isinstance(error, httpx.ConnectError) and attempt > 1):
            raise
    time.sleep(wait)
    return _with_retries(ask, attempt + 1)


def _get(url: str, byte_range: str | None = None) -> httpx.Response:
    """Begin a download. A password goes in a header, which a redirect to another server doesn't pass on."""
    address = httpx.URL(url)
    headers = {"Range": f"bytes={byte_range}"} if byte_range else {}
    request = _client().build_request("GET", address.copy_with(userinfo=b""), headers=headers)
    login = (address.username, address.password) if address.userinfo else None
    before = _is_our_request.set(True)
    try:
        reply = _client().send(request, stream=True, auth=login)
    finally:
        _is_our_request.reset(before)
    if reply.is_success or (reply.status_code, byte_range) == (416, "0-0"):  # an empty file has no first byte
        return reply
    reply.close()
    if reply.status_code == 404:
        raise FileNotFoundError
    raise httpx.HTTPStatusError(
        f"HTTP Error {reply.status_code}: {reply.reason_phrase}", request=request, response=reply
    )


@cache
def _client() -> httpx.Client:
    """Make the one client. It trusts the system's certificates, and keeps no connection that a fork could inherit."""
    return httpx.Client(
        headers={"Accept-Encoding": "identity", "User-Agent": "logprobe"},
        timeout=_TIMEOUT,
        follow_redirects=True,
        verify=ssl.create_default_context(),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
    )


def _check_same_file(reply: httpx.Response, size: int | None, stamp: str | None) -> None:
    if _stamp(reply) != stamp or (size is not None and _size(reply) not in (None, size)):
        raise OSError("it changed on the server while it was being read")


def _cut_after(n_read: int, size: int) -> ConnectionError:
    return ConnectionError(f"the connection was cut after {n_read:,} of {size:,} bytes")


def _size(reply: httpx.Response) -> int | None:
    stated = reply.headers.get("Content-Length", "")
    if reply.status_code == 206:
        stated = reply.headers.get("Content-Range", "").rpartition("/")[2]
    return int(stated) if stated.isdecimal() else None


def _stamp(reply: httpx.Response) -> str | None:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified")
