"""Time the page of a corpus run at a million documents.

    python benchmarks/corpus_page.py RUN [--documents N] [--junk]

RUN is any small finished run. Each of its shards is repeated in a temporary folder until there are N documents.
"""

import argparse
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fastapi.testclient import TestClient

from logprobe.corpus.folder import Counts, open_corpus, shard_footer
from logprobe.corpus.manifest import manifest_path
from logprobe.io.names import shard_path
from logprobe.viewer.app import Guard
from logprobe.viewer.options import ViewerOptions
from logprobe.viewer.serve import app_for

ROWS_A_GROUP = 2000


def inflate(run: Path, folder: Path, n_documents: int) -> None:
    corpus = open_corpus(run)
    manifest_path(folder).parent.mkdir()
    shutil.copy(manifest_path(run), manifest_path(folder))
    text_id = corpus.manifest.columns["text_id"]
    n_rows = n_documents // corpus.n_shards
    for number in range(corpus.n_shards):
        small = corpus.read_shard(number)
        footer = shard_footer(corpus.manifest.id, number, Counts(n_documents=n_rows))
        schema = small.schema.with_metadata(footer)
        with pq.ParquetWriter(shard_path(folder, number), schema, compression="zstd", use_dictionary=False) as writer:
            for first in range(0, n_rows, ROWS_A_GROUP):
                rows = np.arange(first, min(first + ROWS_A_GROUP, n_rows))
                ids = pa.array(rows + number * n_rows, schema.field(text_id).type)
                table = small.take(rows % len(small))
                writer.write_table(table.set_column(schema.get_field_index(text_id), schema.field(text_id), ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--documents", type=int, default=1_000_000)
    parser.add_argument("--junk", action="store_true", help="also time the reading that finds junk")
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        inflate(given.run, Path(folder), given.documents)
        began = time.perf_counter()
        app = app_for(folder, None, ViewerOptions(), Guard("token"))
        client = TestClient(app, base_url="http://localhost", headers={"Authorization": "Bearer token"})
        client.get("/").raise_for_status()
        print(f"{'page':24}{time.perf_counter() - began:6.2f} s")
        questions = {
            "first answer": {},
            "another threshold": {"min": 1.3, "max": 2},
            "another measure": {"measure": "n_words"},
        }
        if given.junk:
            questions |= {"finding junk": {"junk": "true"}, "a threshold with junk": {"junk": "true", "max": 2}}
        for name, query in questions.items():
            began = time.perf_counter()
            answer = client.get("/api/threshold", params=query).raise_for_status().json()
            print(f"{name:24}{time.perf_counter() - began:6.2f} s   {answer['verdict']['headline']}")


if __name__ == "__main__":
    main()
