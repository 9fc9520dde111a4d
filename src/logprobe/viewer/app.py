"""The live viewer's routes, and who may use any viewer. docs/routes.md describes them."""

import asyncio
import ipaddress
import logging
import os
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from logprobe.core.errors import LogprobeError, first_line
from logprobe.io.writing.values import to_json
from logprobe.results.display.page import page
from logprobe.viewer.options import (
    MASKED_MODEL,
    MOST_MEDIA_BYTES,
    GenerateRequest,
    ScoreRequest,
    ViewerOptions,
    explain_invalid,
)

if TYPE_CHECKING:
    from logprobe.viewer.worker import Worker

HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
STALLED_SECONDS = 60  # a client that reads nothing for so long loses its place in the queue
_BYTES_A_CHARACTER = 20  # 12 for an escaped emoji, and 8 to ask for its token by number
_PROSE = (
    "The ferry left the harbor at dawn, and the gulls followed it past the lighthouse and out to the open sea. "
    "On the upper deck, an old man poured himself a cup of hot gravel and opened the morning paper."
)
_EXAMPLES = {
    "One odd word": _PROSE,
    "A garden path": "While the man hunted the deer ran away.\nWhile the man hunted, the deer ran away.",
    "Learning from repetition": "Purple spoons argue quietly under Norway. " * 3,
    "Code": "def mean(values):\n    return sum(values) / len(values)\n",
    "Other scripts": "The fox 🦊 says good morning.\nصباح الخير يا صديقي\n今天天气很好。",
}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Guard:
    """The check of each request's host, origin and token.

    The token is always needed, because other accounts on a machine can reach its loopback address too. A viewer that
    is not `shared` answers only at this machine's own names, and loads any model.
    """

    token: str
    shared: bool = False

    async def __call__(self, request: Request) -> None:
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        try:
            name = urlsplit(f"//{host}").hostname
            sender = None if origin is None else urlsplit(origin).netloc
        except ValueError:
            raise HTTPException(400, "The Host or Origin header is malformed.") from None
        if not self.shared and not is_loopback(name):
            raise HTTPException(403, "This viewer answers only at localhost. To serve others, start it with --host.")
        if sender not in (None, host):
            raise HTTPException(403, "Requests from other sites are refused. Use the viewer's own page.")
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        given = bearer or request.query_params.get("token", "")
        if not secrets.compare_digest(given.encode(), self.token.encode()):
            raise HTTPException(401, "This viewer needs its token. Open the address that logprobe view printed.")


def page_app(document: Callable[[], str], guard: Guard) -> FastAPI:
    """Return an app that serves one page, and nothing else."""
    # FastAPI's own documentation pages are off because they load scripts from a CDN.
    app = FastAPI(openapi_url=None, dependencies=[Depends(guard.__call__)])

    @app.exception_handler(AnyHTTPException)
    async def refuse(request: Request, error: AnyHTTPException) -> JSONResponse:
        return JSONResponse({"error": error.detail}, error.status_code, HEADERS | dict(error.headers or {}))

    @app.exception_handler(ClientDisconnect)
    async def let_go(request: Request, error: ClientDisconnect) -> JSONResponse:
        return JSONResponse({"error": "The request was cut short."}, 400, HEADERS)

    @app.get("/")
    def index() -> HTMLResponse:
        return HTMLResponse(document(), headers=HEADERS)

    return app


def live_app(options: ViewerOptions, guard: Guard, text: str | None = None) -> FastAPI:
    """Return the app that scores what is typed. If it is shared, it offers only the models in its options."""
    from logprobe.viewer.downloads import kind_of  # saved scores needn't wait for the hub's client

    any_model = not guard.shared
    offered = {"models": options.models, "any_model": any_model, "max_characters": options.max_characters}
    slider = {"mask_probability": options.mask_probability, "mask_probability_range": options.mask_probability_range}
    server = offered | {"text": text, "examples": _examples(MASKED_MODEL if any_model else None)}
    server |= {"max_media_bytes": MOST_MEDIA_BYTES, "kinds": {name: kind_of(name) for name in options.models}}
    document = page({"title": "Live editor", "options": options.look.for_page() | slider, "server": server})
    app = page_app(lambda: document, guard)
    app.state.requests = 0
    starting = asyncio.Lock()
    too_long = (
        f"The viewer takes texts of up to {options.max_characters:,} characters. "
        "Raise --max-characters, or use logprobe score -o page.html."
    )

    @cache
    def worker() -> "Worker":
        from logprobe.viewer.worker import Worker  # torch takes seconds to import, and the page needn't wait

        app.state.worker = Worker(options)
        return app.state.worker

    async def lines(name: str, form: ScoreRequest | GenerateRequest) -> AsyncGenerator[str]:
        try:
            async with starting:
                started = await asyncio.to_thread(worker)
            async with aclosing(started.events(name, form)) as events:
                async for event in events:
                    yield to_json(event) + "\n"
        except LogprobeError as error:
            yield to_json({"event": "error", "error": str(error)}) + "\n"
        except Exception as error:  # the status line has gone, so this is the only way left to tell the client
            logging.getLogger("uvicorn.error").exception("Scoring failed")
            yield to_json({"event": "error", "error": f"Scoring failed: {first_line(error)}."}) + "\n"

    def leave() -> None:
        app.state.requests -= 1

    @app.get("/api/settings")
    async def read_settings() -> dict[str, Any]:
        return offered | slider

    @app.post("/api/score")
    async def score(request: Request) -> StreamingResponse:
        return await accept(request, ScoreRequest)

    @app.post("/api/generate")
    async def generate(request: Request) -> StreamingResponse:
        return await accept(request, GenerateRequest)

    async def accept(request: Request, kind: type[ScoreRequest] | type[GenerateRequest]) -> StreamingResponse:
        limit = 4096 + _BYTES_A_CHARACTER * options.max_characters + MOST_MEDIA_BYTES * 4 // 3  # in base64
        body = await _read_json(request, limit, f"{too_long} A file may have {MOST_MEDIA_BYTES:,} bytes.")
        try:
            form = kind.model_validate_json(body)
        except ValidationError as error:
            raise HTTPException(422, explain_invalid(kind, error)) from error
        if len(form.text) + len(getattr(form, "context", "")) > options.max_characters:
            raise HTTPException(413, too_long)
        name = form.model or options.models[0]
        others = {name, getattr(form, "versus", None) or name}.difference(options.models)
        if others and not any_model:
            raise HTTPException(403, f"This viewer offers only {', '.join(options.models)}.")
        if not all(map(_may_be_named, others)):
            refusal = "The page takes a hub name or a folder. For a file or an address, start logprobe view -m with it."
            raise HTTPException(403, refusal)
        if app.state.requests >= options.max_requests:
            raise HTTPException(429, "The viewer's queue is full. Try again in a moment.", {"Retry-After": "2"})
        app.state.requests += 1
        return _Stream(lines(name, form), leave)

    return app


class _Stream(StreamingResponse):
    """JSON lines that stop being computed when the client leaves, and always give their place in the queue back.

    They are computed at the model's pace and not at the client's, so that a client that stops reading holds no model.
    """

    def __init__(self, lines: AsyncGenerator[str], leave: Callable[[], None]) -> None:
        self.lines = lines
        self.leave = leave
        self.unsent: asyncio.Queue[str | None] = asyncio.Queue()  # None ends them
        super().__init__(self._computed(), media_type="application/x-ndjson", headers=HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(STALLED_SECONDS):
                await send(message)

        computing = asyncio.create_task(self._compute())
        try:
            with suppress(ClientDisconnect, TimeoutError):
                await super().__call__(scope, receive, send_in_time)
        finally:
            computing.cancel()
            self.leave()

    async def _compute(self) -> None:
        async with aclosing(self.lines):
            async for line in self.lines:
                self.unsent.put_nowait(line)
        self.unsent.put_nowait(None)

    async def _computed(self) -> AsyncGenerator[str]:
        while (line := await self.unsent.get()) is not None:
            yield line


def _may_be_named(model: str) -> bool:
    """Return whether a page may name this model: a folder or a hub name, but no address and no file."""
    path = os.path.expanduser(model)
    return os.path.isdir(path) or not (os.path.lexists(path) or ":" in model or model.lower().endswith(".gguf"))


async def _read_json(request: Request, limit: int, refusal: str) -> bytes:
    """Return the JSON that was sent, or refuse it as soon as it outgrows `limit` bytes."""
    media_type = request.headers.get("content-type", "").split(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the header Content-Type: application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, refusal)
    return bytes(body)


def _examples(masked_model: str | None) -> list[dict[str, Any]]:
    """Return the examples. The one for masked models switches to an offered one, or else to `masked_model`."""
    side_by_side = {"title": "Masking at 0.2 and at 0.8", "text": _PROSE, "compare": [0.2, 0.8], "model": masked_model}
    return [*({"title": title, "text": text.rstrip(" ")} for title, text in _EXAMPLES.items()), side_by_side]
