"""The documents that a filtering removes, each with the rule that took it."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from logprobe.corpus.filtering.rules import Cut
from logprobe.corpus.folder import shard_path
from logprobe.corpus.scored import Scored, readable
from logprobe.io.columns import free_name


def removed_from(scored: Scored, shards: Iterable[pd.DataFrame], cuts: list[Cut]) -> Iterator[pa.Table]:
    """A table for each judged shard: its own columns, then `percentile` and `rule`."""
    names = pa.array(cut.name for cut in cuts)
    removes = np.array([cut.band is None for cut in cuts])
    for documents in shards:
        number = int(documents.shard.iloc[0])
        outcome = documents.outcome.to_numpy()
        with readable(shard_path(scored.folder, number)) as file:
            table = file.read().replace_schema_metadata()
        ours = {"percentile": pa.array(documents.percentile, from_pandas=True), "rule": names.take(outcome)}
        for name, column in ours.items():
            table = table.append_column(free_name(name, table.column_names), column)
        yield table.filter(removes[outcome])
