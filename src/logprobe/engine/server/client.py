"""Requests to the one server that the user has named."""

import math
import os
import threading
import weakref
from contextlib import suppress
from itertools import count
from typing import Any

from logprobe.core.errors import LogprobeError, first_line, optional_module
from logprobe.io.web import is_retryable, retry_delay

KEY = "LOGPROBE_API_KEY"


class Refused(LogprobeError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, address: str) -> None:
        self._httpx = httpx = optional_module("httpx", "server", "A server")
        self.address = address
        self.n_requests = int(_setting("LOGPROBE_REQUESTS", 8))
        self._timeout = _setting("LOGPROBE_TIMEOUT", 120)
        self._key = os.environ.get(KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise LogprobeError(f"{KEY} holds characters that no key has. Set it again.")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = httpx.Client(headers=headers, timeout=self._timeout, limits=httpx.Limits(max_connections=None))
        weakref.finalize(self, self._http.close)

    def ask(
        self, url: str, body: Any = None, *, is_trial: bool = False, stop: threading.Event | None = None
    ) -> dict[str, Any]:
        """POST the body, or without one GET. In a trial, a refused connection and a 500 are answers."""
        stop = stop or threading.Event()
        for attempt in count(1):
            retry_after = ""
            try:
                reply = self._http.request("GET" if body is None else "POST", url, json=body)
            except self._httpx.TimeoutException:
                problem = f"sent no reply in {self._timeout:g} s. Lower LOGPROBE_REQUESTS, or raise LOGPROBE_TIMEOUT."
                failure = Refused(f"{self.address} {problem}")
                is_passing = attempt < 3
            except (self._httpx.HTTPError, self._httpx.InvalidURL) as error:
                reason = self._without_key(first_line(error))
                failure = Refused(f"{self.address} can't be reached ({reason}). Check the address, and that it runs.")
                is_passing = not is_trial
            else:
                if reply.is_success:
                    return self._content(reply)
                failure = self._refusal(reply)
                is_passing = is_retryable(reply.status_code)
                is_passing &= not (is_trial and reply.status_code in (500, 501) and attempt > 1)
                retry_after = reply.headers.get("Retry-After", "")
            if not is_passing or (wait := retry_delay(attempt, retry_after)) is None or stop.wait(wait):
                break
        raise failure

    def _content(self, reply: Any) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(content := reply.json(), dict):
                return content
        problem = "sent a reply that is empty, cut short or no JSON. Give the address of its API, which may end in /v1."
        raise Refused(f"{self.address} {problem}", reply.status_code)

    def _refusal(self, reply: Any) -> Refused:
        status = reply.status_code
        fix = "Check its log."
        if status in (401, 403):
            fix = f"Put its key into the environment variable {KEY}."
        elif status == 429:
            fix = "Try later, or lower LOGPROBE_REQUESTS."
        elif status == 404 or reply.is_redirect:
            fix = "Check the address and the model's name."
        elif status == 400:
            fix = "If the text is too long for it, give its context_length."
        said = " ".join(self._without_key(reply.text).split())[:300]
        return Refused(f"{self.address} answered {status} {said!r}. {fix}", status)

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "…") if self._key else text


def _setting(name: str, default: float) -> float:
    with suppress(ValueError):
        if 1 <= (value := float(os.environ.get(name) or default)) < math.inf:
            return value
    raise LogprobeError(f"{name} must be a number, 1 or more.")
