"""The routes of saved scores. A large run's page holds none of them, and asks for what comes into sight."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import pandas as pd
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse

from logprobe.display.page import page
from logprobe.display.palette import Look
from logprobe.errors import LogprobeError
from logprobe.scores import store
from logprobe.scores.listing import listing_of
from logprobe.scores.page import MOST_TOKENS, heading_data, held_data, page_data, saved_options
from logprobe.scores.scores import Scores, page_of_scores, tables_of
from logprobe.viewer.app import HEADERS, page_app

_FEW_TOKENS = 20_000  # a run of up to so many is sent whole
_MOST_ROWS = 500
_OF_TEXTS = ("texts", "words", "tokens", "turns", "contexts")
_EXCERPT = 300  # characters of a cell in a row


def folder_app(folder: Path, look: Look, token: str | None) -> FastAPI:
    """The table of tokens, by far the largest, is read when the first text is shown."""
    scores = Scores(*store.load(folder, only=("texts", "words", "rows", "turns", "contexts")))
    return saved_app(scores, cache(lambda: store.load(folder, only=("tokens",))[0]["tokens"]), look, token)


def saved_app(scores: Scores, read_tokens: Callable[[], pd.DataFrame], look: Look, token: str | None) -> FastAPI:
    reading = Lock()

    def tables() -> dict[str, pd.DataFrame]:
        with reading:
            return tables_of(scores) | {"tokens": read_tokens()}

    n_texts = len(scores.texts)
    if n_texts <= 1 or scores.summary["n_tokens"] <= _FEW_TOKENS:
        return page_app(page_of_scores(Scores(tables(), scores.summary, scores.settings), look), token)
    listing = listing_of(scores, n_texts)
    run = heading_data(scores.summary, scores.settings, scores.texts) | {"listing": listing.outline()}
    app = page_app(page({"run": run, "options": saved_options(scores.settings, look)}), token)

    @app.exception_handler(LogprobeError)
    def damaged(request: Request, error: LogprobeError) -> JSONResponse:
        return JSONResponse({"error": str(error)}, 500, HEADERS)

    def checked(text: str) -> int:
        if not (text.isdecimal() and len(text) < 12 and int(text) < n_texts):
            raise HTTPException(404, f"The texts are numbered from 0 to {n_texts - 1}.")
        return int(text)

    @app.get("/api/rows")
    def rows(ids: str = "") -> JSONResponse:
        chosen = list(map(checked, ids.split(",")))
        if len(chosen) > _MOST_ROWS:
            raise HTTPException(413, f"Ask for up to {_MOST_ROWS} rows at once.")
        columns = [map(_excerpt, listing.values(name, chosen)) for name in listing.table.columns]
        return JSONResponse(list(zip(*columns, strict=True)), headers=HEADERS)

    @app.get("/api/column")
    def column(name: str = "") -> JSONResponse:
        if name not in listing.table:
            raise HTTPException(404, f"The columns are {', '.join(listing.table.columns)}.")
        return JSONResponse(listing.values(name, slice(None)), headers=HEADERS)

    @app.get("/api/text")
    def text(id: str = "") -> JSONResponse:
        number = checked(id)
        own = {name: _rows_of_text(table, number) for name, table in tables().items() if name in _OF_TEXTS}
        return JSONResponse(page_data(own, None, scores.settings), headers=HEADERS)

    @app.get("/api/export")
    def export() -> JSONResponse:
        return JSONResponse(held_data(tables(), scores.summary, scores.settings, MOST_TOKENS), headers=HEADERS)

    return app


def _rows_of_text(table: pd.DataFrame, number: int) -> pd.DataFrame:
    first, stop = table.text_id.searchsorted([number, number + 1])
    return table.iloc[first:stop].assign(text_id=0).reset_index(drop=True)


def _excerpt(cell: Any) -> Any:
    return cell[:_EXCERPT] if isinstance(cell, str) else cell
