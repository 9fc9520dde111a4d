"""What comes before each document, by the rules that `read` and `score` have for it."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from logprobe.core.errors import LogprobeError
from logprobe.corpus.documents import Document, all_fields
from logprobe.inputs.columns import infer_roles, resolve_context
from logprobe.inputs.documents import Documents, add_contexts, add_prompts, make_documents
from logprobe.inputs.names import may_have_context
from logprobe.inputs.roles import ContextTemplate, Roles
from logprobe.io.columns import Names, as_names, fold_name
from logprobe.io.options import ReadOptions
from logprobe.io.reader import read_records
from logprobe.io.sources import Source
from logprobe.io.table import Origin, Table, make_frame

_FIRST_RECORDS = 200


@dataclass(frozen=True)
class Contexts:
    context_column: list[str] = field(default_factory=list)
    context_template: str | None = None
    context: str | None = None
    joiner: str | None = None
    as_typed: bool = False

    @classmethod
    def checked(cls, columns: Names, template: str | None, context: Any, joiner: Any, as_typed: bool) -> "Contexts":
        if as_names(columns) and template is not None:
            raise LogprobeError("context_column and context_template are two ways to give a context. Use one.")
        for name, value in {"context": context, "joiner": joiner}.items():
            if value is not None and not isinstance(value, str):
                raise LogprobeError(f"{name} must be one string for a corpus. For each document's own, name a column.")
        return cls([str(name) for name in as_names(columns) if name != ""], template, context, joiner, bool(as_typed))

    def inferred(self, source: Source, reading: ReadOptions) -> "Contexts":
        """Return them with the columns that `read` would take for the context, by a file's first records."""
        column = reading.named[0]
        if self.names or not (self.context or may_have_context(column)):
            return self
        layout, records = read_records(source, reading)
        with closing(records):
            table = Table(make_frame(list(all_fields(islice(records, _FIRST_RECORDS), layout))), [Origin("", "", [])])
        texts = [name for name in table.frame.columns if fold_name(name) == fold_name(column)]
        if layout.format == "text" or not texts:
            return self
        roles = Roles(texts[:1], [], [], None, [], None, inferred=["context_column"], as_typed=self.as_typed)
        roles, context = resolve_context(table, roles, self.context, "texts")
        roles = infer_roles(table, roles, "texts")
        return replace(
            self, context_column=roles.context_column, context_template=roles.context_template, context=context
        )

    @property
    def names(self) -> list[str]:
        """The columns that are used."""
        return (
            self.context_column if self.context_template is None else ContextTemplate.parse(self.context_template).names
        )

    def passages(self, documents: list[Document], always: bool = False) -> Documents:
        """The documents are all texts or all conversations. With `always`, no context is an empty one."""
        bare = make_documents([], None, self.joiner, self.as_typed)
        if conversations := [each.conversation for each in documents if each.conversation is not None]:
            Roles([], [], [], None, [], None, self.context_template).check_no_template("A conversation")
            prompts = [self.context] * len(conversations)
            return replace(bare, conversations=add_prompts(conversations, prompts) if self.context else conversations)
        texts = [each.text for each in documents]
        pieces: list[list[str]] = []
        if self.names and documents:
            has_pieces = Roles([], self.context_column, [], None, [], None, self.context_template).has_pieces
            rows = [_cells(each, has_pieces) for each in documents]
            texts, *pieces = map(list, zip(*rows, strict=True))
        if self.context_template is not None and documents:
            template = ContextTemplate.parse(self.context_template)
            pieces = [[template.filled(dict(zip(self.names, row[1:], strict=True))) for row in rows]]
        if self.context is not None or (always and not pieces):
            pieces.insert(0, [self.context or ""] * len(texts))
        return add_contexts(replace(bare, texts=texts), pieces, self.joiner)


def _cells(document: Document, has_pieces: bool) -> list[str]:
    cells = [document.text, *document.contexts]
    return [cell.strip() for cell in cells] if has_pieces else cells
