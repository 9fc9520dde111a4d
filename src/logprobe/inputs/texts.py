"""What `logprobe.read` returns."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from logprobe.inputs.arrangement import Arrangement
from logprobe.inputs.joining import join
from logprobe.io.columns import listed


class Texts:
    """What `logprobe.read` returns: pass it where texts are wanted, and the table comes back with the scores.

    With several text columns, a row's texts follow one another.
    """

    def __init__(self, arrangement: Arrangement) -> None:
        self._arrangement = arrangement

    @property
    def table(self) -> pd.DataFrame:
        """The table as it was read."""
        return self._arrangement.table.frame.copy()

    def __len__(self) -> int:
        return len(self._arrangement.row)

    def __iter__(self) -> Iterator[Any]:
        """Each text, joined in the default way; or its messages, or its token ids."""
        if (parts := self._arrangement.parts) is not None:
            return iter(join(parts, None)[0])
        if (conversations := self._arrangement.conversations) is not None:
            return (each.messages for each in conversations)
        if (ids := self._arrangement.ids) is not None:
            return (each.tolist() for each in ids)
        return iter(self._arrangement.strings)

    def __repr__(self) -> str:
        table = self._arrangement.table
        columns = listed(self._arrangement.roles.column)
        return f"Texts({len(self):,} from {columns} of {table.name}, {len(table.frame):,} rows)"


def arrangement_of(texts: Texts) -> Arrangement:
    return texts._arrangement
