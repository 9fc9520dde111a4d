"""The routes of a corpus run, finished or not. Its page asks what each position of the thresholds would drop."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Lock

from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse

from logprobe.core.errors import LogprobeError
from logprobe.core.wording import plural
from logprobe.corpus.folder import UnfinishedCorpus, open_so_far
from logprobe.corpus.threshold import Question, Thresholds
from logprobe.results.display import report
from logprobe.results.display.page import page
from logprobe.results.display.palette import Look
from logprobe.results.display.paths import short_name
from logprobe.viewer.app import HEADERS, Guard, page_app


def corpus_app(folder: Path, look: Look, guard: Guard) -> FastAPI:
    """Return the app for a corpus run. A page that is loaded again takes in the shards that were finished meanwhile."""
    corpus = open_so_far(folder)
    thresholds = _thresholds_of(corpus)
    reading = Lock()
    typed = f"./{folder}" if str(folder).startswith("-") else str(folder)

    def document() -> str:
        nonlocal corpus, thresholds
        with reading, suppress(LogprobeError):  # a run that has gone says so when it is asked about
            if _state_of(now := open_so_far(folder)) != _state_of(corpus):
                corpus, thresholds = now, _thresholds_of(now)
        title = f"{folder.resolve().name} by {short_name(corpus.manifest.model['name'])}"
        return page({"title": title, "parts": list(_parts(corpus, thresholds)), "options": look.for_page()})

    app = page_app(document, guard)

    @app.get("/api/threshold")
    def threshold(
        measure: str = "",
        by: str = "",
        min: str = "",
        max: str = "",
        junk: str = "",
        source: str = "",
        samples: str = "",
        run: str = "",
    ) -> JSONResponse:
        own = thresholds
        if own is None or run not in ("", _state_of(own.corpus)):
            raise HTTPException(409, "The run has changed since this page was loaded. Reload the page.")
        bounds = (_bound(min), _bound(max)) if min or max else None
        try:
            measure = measure or own.measures()[0]
            by = by or own.source_columns()[0]
            question = Question(measure, by, bounds, junk == "true", source or None, samples == "random")
            return JSONResponse(own.answer(question, typed), headers=HEADERS)
        except LogprobeError as error:
            raise HTTPException(422, str(error)) from error

    return app


def _thresholds_of(corpus: UnfinishedCorpus) -> Thresholds | None:
    return Thresholds(corpus) if corpus.counts.n_documents else None


def _state_of(corpus: UnfinishedCorpus) -> str:
    return f"{corpus.manifest.id}-{corpus.n_shards}-{corpus.counts.n_documents}"


def _parts(corpus: UnfinishedCorpus, thresholds: Thresholds | None) -> Iterator[report.Part]:
    counts = corpus.counts
    if corpus.n_shards < len(corpus.manifest.shards()):
        n_records = sum(each.n_records for each in corpus.manifest.inputs)
        sentence = (
            f"{counts.n_documents:,} of {plural(n_records, 'document')} are scored so far, and all figures here are of "
            "those, which are no random sample. Reload to see more. logprobe filter takes the run once logprobe corpus "
            "has finished it."
        )
        yield report.verdict("Unfinished", sentence, "bad")
    if counts.n_set_aside:
        yield report.paragraph(f"Not counted, and never kept: {plural(counts.n_set_aside, 'record')} set aside.")
    if thresholds is not None:
        key = report.paragraph("")
        if not corpus.manifest.settings.chat:
            has_tokens = corpus.manifest.settings.tokens
            key = report.legend() if has_tokens else report.paragraph("A run with --tokens has them in colour.")
        menus = {"measures": thresholds.measures(), "columns": thresholds.source_columns()}
        yield {"part": "threshold", "run": _state_of(corpus), "key": key} | menus


def _bound(typed: str) -> float | None:
    if typed in ("", "none"):
        return None
    with suppress(ValueError):
        if math.isfinite(bound := float(typed)):
            return bound
    raise HTTPException(422, f"A threshold must be a number, such as 1.5, not {typed[:40]!r}.")
