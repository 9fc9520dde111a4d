"""The routes. docs/routes.md describes them."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import cache
from typing import TYPE_CHECKING, Any

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.types import Receive, Scope, Send

from logprobe.core.errors import LogprobeError, first_line
from logprobe.io.writing.values import to_json
from logprobe.results.display.page import page
from logprobe.viewer.forms import GenerateRequest, ScoreRequest
from logprobe.viewer.guard import Guard, bounded_body, may_be_named
from logprobe.viewer.settings import Settings, explain

if TYPE_CHECKING:
    from logprobe.viewer.worker import Worker

HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_BYTES_A_CHARACTER = 20  # 12 for an escaped emoji, and 8 to ask for its token by number


def page_app(document: Callable[[], str], guard: Guard) -> FastAPI:
    """Serves one page, and nothing else."""
    # FastAPI's own documentation pages are off because they load scripts from a CDN.
    app = FastAPI(openapi_url=None, dependencies=[Depends(guard.__call__)])

    @app.exception_handler(AnyHTTPException)
    async def refuse(request: Request, error: AnyHTTPException) -> JSONResponse:
        return JSONResponse({"error": error.detail}, error.status_code, HEADERS | dict(error.headers or {}))

    @app.get("/")
    def index() -> HTMLResponse:
        return HTMLResponse(document(), headers=HEADERS)

    return app


def live_app(settings: Settings, guard: Guard, text: str | None = None) -> FastAPI:
    """A viewer that is shared with others offers only the models in its settings."""
    from logprobe.viewer.examples import examples, masked_model_among  # saved scores needn't wait for the hub's client

    any_model = not guard.shared
    offered = {"models": settings.models, "any_model": any_model, "max_characters": settings.max_characters}
    slider = {"mask_probability": settings.mask_probability, "mask_probability_range": settings.mask_probability_range}
    server = offered | {"text": text, "examples": examples(masked_model_among(settings.models, any_model))}
    document = page({"options": settings.look.for_page() | slider, "server": server})
    app = page_app(lambda: document, guard)
    app.state.requests = 0
    starting = asyncio.Lock()
    too_long = (
        f"The viewer takes texts of up to {settings.max_characters:,} characters. "
        "Raise --max-characters, or use logprobe score -o page.html."
    )

    @cache
    def worker() -> "Worker":
        from logprobe.viewer.worker import Worker  # torch takes seconds to import, and the page needn't wait

        app.state.worker = Worker(settings)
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
        body = await bounded_body(request, 4096 + _BYTES_A_CHARACTER * settings.max_characters, too_long)
        try:
            form = kind.model_validate_json(body)
        except ValidationError as error:
            reason = explain(error)
            if "surrogate" in reason or "end of hex escape" in reason:
                reason = "The JSON holds half of a character, such as a cut emoji. Remove it"
            raise HTTPException(422, f"{reason}.") from error
        if len(form.text) + len(getattr(form, "context", "")) > settings.max_characters:
            raise HTTPException(413, too_long)
        name = form.model or settings.models[0]
        others = {name, getattr(form, "versus", None) or name}.difference(settings.models)
        if others and not any_model:
            raise HTTPException(403, f"This viewer offers only {', '.join(settings.models)}.")
        if not all(map(may_be_named, others)):
            refusal = "The page takes a hub name or a folder. For a file or an address, start logprobe view -m with it."
            raise HTTPException(403, refusal)
        if app.state.requests >= settings.max_requests:
            raise HTTPException(429, "The viewer's queue is full. Try again in a moment.", {"Retry-After": "2"})
        app.state.requests += 1
        return _Stream(lines(name, form), leave)

    return app


class _Stream(StreamingResponse):
    """JSON lines that stop being computed when the client leaves, and always give their place in the queue back."""

    def __init__(self, lines: AsyncGenerator[str], leave: Callable[[], None]) -> None:
        super().__init__(lines, media_type="application/x-ndjson", headers=HEADERS)
        self.lines = lines
        self.leave = leave

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self.leave()
            await self.lines.aclose()
