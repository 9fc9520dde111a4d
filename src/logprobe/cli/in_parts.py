"""`logprobe score` on large files: read, scored and written a part at a time, so that memory stays flat."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from logprobe.cli.groups import Contexts, SourceFlags
from logprobe.cli.output import guard_lines
from logprobe.core.errors import gathering_notes, warn
from logprobe.core.wording import plural
from logprobe.engine.protocol import Model, backend_of
from logprobe.inputs.arrangement import Texts, arrange, arrange_for, arrangement_of, is_study
from logprobe.inputs.documents import make_documents
from logprobe.inputs.read import columns_named, texts_in
from logprobe.inputs.roles import Roles
from logprobe.inputs.tokens.tokenizing import check_markers
from logprobe.io.finding import find_files
from logprobe.io.inputs import read_parts
from logprobe.io.names import is_local
from logprobe.io.options import ReadOptions
from logprobe.io.table import Table
from logprobe.io.writing.export import write_frames
from logprobe.results.display.terminal import progress_bar
from logprobe.results.lines import summary_lines
from logprobe.results.scores import table_by
from logprobe.results.summary import Pool
from logprobe.scoring.boundary import can_correct
from logprobe.streaming import Parts, kind_of

PART_BYTES = 500_000
_SHARES = ("top1_accuracy", "top5_accuracy")


@dataclass(frozen=True)
class LargeInput:
    paths: list[str]
    reading: ReadOptions
    roles: Roles  # as the first part has decided them
    context: str | None  # what is left of the flag, which may have named a column
    columns: list[Any]  # of all parts
    n_texts: int
    first: Texts

    def parts(self) -> Iterator[Texts]:
        tables = read_parts(self.paths, self.reading, PART_BYTES)
        while True:
            with gathering_notes():  # which the first reading has given
                if (table := next(tables, None)) is None:
                    return
                texts = Texts(arrange(_with_columns(table, self.columns), self.roles))
            yield texts


def large_input(source: SourceFlags, contexts: Contexts, by: str | None) -> LargeInput | None:
    """None unless it is files with a text in each row, and several parts of them.

    They are read through, so that a fault shows before the work starts.
    """
    if source.text or not source.inputs or not all(is_local(each) and each != "-" for each in source.inputs):
        return None
    roles: dict[str, Any] = {"column": source.column} | contexts.roles
    options = (source.sheet, source.split, source.encoding, source.delimiter, source.quoting, source.header_row)
    reading = ReadOptions(columns_named(**roles), *options, as_typed=source.as_typed).checked()
    paths = [path for each in source.inputs for path in find_files(each, bool(reading.named))]
    if not all(map(os.path.isfile, paths)) or sum(map(os.path.getsize, paths)) < PART_BYTES / 4:
        return None
    first = None
    context = contexts.options["context"]
    columns: dict[Any, None] = {}
    sizes: list[int] = []
    with gathering_notes() as notes:
        for table in read_parts(paths, reading, PART_BYTES):
            if (table.presets and table.presets.group) or (by == "word" and (table.file_column or not table.plain)):
                return None
            columns |= dict.fromkeys(table.frame.columns)
            table = replace(_with_columns(table, list(columns)), paths=tuple(paths))
            if first is None:
                read = arrangement_of(texts_in(table, as_typed=source.as_typed, **roles))
                first, context = arrange_for(read, "texts", context, as_typed=False)
            sizes.append(len((arrange(table, first.given[1]) if sizes else first).row))
    if first is None or len(sizes) < 2:
        return None
    for note in {kind_of(str(note)): note for note in reversed(notes)}.values():
        warn(note)
    return LargeInput(paths, reading, first.given[1], context, list(columns), sum(sizes), Texts(first))


def score_in_parts(
    model: Model, large: LargeInput, options: dict[str, Any], by: str, output: Path, guard_formulas: bool | None
) -> list[tuple[str, str]]:
    """Returns the summary's lines."""
    backend = backend_of(model)
    if options["word_boundary"] is None:  # every part has the columns of the first
        options = options | {"word_boundary": is_study(arrangement_of(large.first)) and can_correct(backend)}
    parts = Parts(model, options | {"context": large.context, "progress": False})
    if options["markers"] is None and backend.vocabulary.tokenizer.chat_template:  # before any part is scored
        n_before = 0
        for texts in large.parts():
            with parts.renumbering("text", n_before):
                check_markers(backend.vocabulary, make_documents(texts, large.context, None), backend.name, None)
            n_before += len(texts)
    pool = Pool()
    sums: Counter[str] = Counter()
    settings: dict[str, Any] = {}

    def tables() -> Iterator[pd.DataFrame]:
        with progress_bar("Scoring", options["progress"]) as report:
            for texts in large.parts():
                scores = parts.score(texts)
                summary = scores.summary
                settings.update(scores.settings | settings)
                pool.add(scores.texts, summary)
                sums.update(
                    {name: summary[name] * summary["n_scored"] for name in _SHARES if summary.get(name) is not None}
                )
                if summary.get("gain_bits"):
                    sums.update(
                        gain_bits=summary["gain_bits"], gain_words=summary["gain_bits"] / summary["gain_bits_per_word"]
                    )
                table = table_by(scores, by)
                sums.update(texts=len(texts), rows=len(table))
                report(sums["texts"], large.n_texts)
                yield table

    n_guarded = write_frames(tables(), output, guard_formulas)
    summary = pool.summary()
    summary |= {name: sums[name] / summary["n_scored"] for name in _SHARES if name in sums}
    if "gain_bits" in sums:
        summary |= {"gain_bits": sums["gain_bits"], "gain_bits_per_word": sums["gain_bits"] / sums["gain_words"]}
    wrote = ("wrote", f"{plural(sums['rows'], 'row')} to {output}")
    return [*summary_lines(summary, settings), wrote, *guard_lines(n_guarded)]


def _with_columns(table: Table, columns: list[Any]) -> Table:
    missing = {name: None for name in columns if name not in table.frame}
    return replace(table, frame=table.frame.assign(**missing)[columns])
