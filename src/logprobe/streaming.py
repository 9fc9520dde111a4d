"""`logprobe.stream`: `score` for texts that needn't fit in memory, or ever end."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from logprobe.api import score
from logprobe.core.errors import LogprobeError, gathering_notes, warn
from logprobe.core.options import whole_number
from logprobe.engine.loading import ModelLike, load_with_reference
from logprobe.engine.protocol import Model
from logprobe.inputs.arrangement import arrangement_of
from logprobe.inputs.read import read, texts_as
from logprobe.io.columns import Names, as_names
from logprobe.results.rows import our_column
from logprobe.results.scores import Scores, tables_of

_CHARACTERS_A_BATCH_TOKEN = 32
_MOST_TEXTS = 1000  # in a batch, so that an endless stream of short texts yields soon


def stream(
    model: ModelLike,
    texts: Iterable[Any],
    *,
    column: Names = None,
    context_column: Names = None,
    context_template: str | None = None,
    batch_size: int | None = None,
    **options: Any,
) -> Iterator[Scores]:
    """Score texts a batch at a time, as they come. `text_id` counts on through the batches.

    Args:
        texts: Any iterable of strings, conversations or token ids; or of rows, as a streaming data set has them.
        column: For rows, this and the next two are as in `logprobe.read`.
        batch_size: How many make a batch. By default enough to keep the model busy, and at most 1,000.
        options: Those of `logprobe.score`. A `context` is the same for all texts.
    """
    inspect.signature(score).bind(model, texts, **options)
    if isinstance(texts, str | bytes | Mapping) or hasattr(texts, "columns") or not isinstance(texts, Iterable):
        raise LogprobeError(
            "stream takes an iterable of texts or rows. For a file or a table, use score_corpus or read."
        )
    if not isinstance(options.get("context", ""), str | None):
        raise LogprobeError(
            "context must be one string for a stream. For each text's own, give rows and context_column."
        )
    if batch_size is not None:
        whole_number("batch_size", batch_size, 1)
    backend, second = load_with_reference(model, options.get("reference"))
    parts = Parts(Model(backend), options | {"reference": second and Model(second)})
    roles: dict[str, Any] = {"column": column, "context_column": context_column, "context_template": context_template}
    roles["as_typed"] = options.get("as_typed", False)
    batches = _batches(texts, batch_size, _CHARACTERS_A_BATCH_TOKEN * backend.abilities.batch_tokens)
    return _scored(parts, batches, roles)


class Parts:
    """Scores one part of the texts after another, as if they were one run."""

    def __init__(self, model: Model, options: dict[str, Any]) -> None:
        self._model = model
        self._options = options
        self._n_texts = 0
        self._said: set[str] = set()

    def score(self, texts: Any) -> Scores:
        with self.renumbering("text|conversation", self._n_texts):
            scores = score(self._model, texts, **self._options)
        self._options = self._options | {"word_boundary": scores.settings["word_boundary"]}  # the first part decides
        columns = scores.settings.get("input", {}).get("column", [])
        for name, table in tables_of(scores).items():
            ids = [f"{column}_text_id" for column in columns] if name == "rows" and len(columns) > 1 else ["text_id"]
            for each in ids:
                table[our_column(table, each)] += self._n_texts
        self._n_texts += len(scores.texts)
        return scores

    @contextmanager
    def renumbering(self, units: str, n_before: int) -> Iterator[None]:
        """Messages count from the stream's start, and a kind of note is given only for the first part that has it."""

        def renumbered(message: str) -> str:
            def moved(found: re.Match[str]) -> str:
                return f"{found[1]}{int(found[2].replace(',', '')) + n_before}"

            return re.sub(rf"(?i)\b((?:{units})(?: |s\[))(\d+(?:,\d{{3}})*)", moved, message)

        try:
            with gathering_notes() as notes:
                yield
        except LogprobeError as error:
            raise LogprobeError(renumbered(str(error))) from error
        for note in notes:
            if (kind := kind_of(str(note))) not in self._said:
                self._said.add(kind)
                warn(f"{renumbered(str(note))} Later texts get no such note.")


def kind_of(note: str) -> str:
    """The note without its examples and counts."""
    return re.sub(r"(?<!\w)'.*?'| and [\d,]+ more|[\d,]+|s\b", "", note)


def _scored(parts: Parts, batches: Iterator[list[Any]], roles: dict[str, Any]) -> Iterator[Scores]:
    n_rows = 0
    decided = None  # the first batch decides, where the user has not
    for batch in batches:
        texts: Any = batch
        if isinstance(batch[0], Mapping):
            with parts.renumbering("row", n_rows):
                rows = list(map(dict, batch))
                texts = read(rows, **roles) if decided is None else texts_as(rows, decided)
            decided = decided or arrangement_of(texts).given[1]
        elif any(as_names(roles[name]) for name in ("column", "context_column", "context_template")):
            raise LogprobeError("column= and the like are for rows, and these are texts. Leave them out.")
        n_rows += len(batch)
        yield parts.score(texts)


def _batches(texts: Iterable[Any], size: int | None, most_characters: int) -> Iterator[list[Any]]:
    batch = []
    n_characters = 0
    for text in texts:
        batch.append(text)
        n_characters += len(str(text))
        if len(batch) == (size or _MOST_TEXTS) or (size is None and n_characters >= most_characters):
            yield batch
            batch = []
            n_characters = 0
    if batch:
        yield batch
