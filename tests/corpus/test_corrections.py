"""A run of the first release resumes, and the shards that a correction changes are scored again."""

import json
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import tiny
import transformers

import logprobe as lp
from logprobe.backends.model import backend_of

PLAIN = ["the ferry left", "she left at tea"]


def as_first_release(model, texts, wrong_by=0.0, stored=None, **options):
    """A finished run with a shard for each text, as that release would have stored it."""
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    lp.score_corpus(model, "in.jsonl", "out", shard_bytes=1, **options)
    right = pd.read_parquet("out")
    for shard in Path("out").glob("*.parquet"):
        footer = {"logprobe.shard": pq.read_metadata(shard).metadata[b"logprobe.shard"]}
        table = pq.read_table(shard)
        table = table.set_column(
            table.column_names.index("logprob"), "logprob", [[table["logprob"][0].as_py() + wrong_by]]
        )
        pq.write_table(table.replace_schema_metadata(footer), shard)
    path = Path("out/__logprobe/manifest.json")
    manifest = json.loads(path.read_text()) | {"version": 1}
    manifest["model"] |= asdict(backend_of(model).released_identity("corpus"))
    manifest["settings"] |= stored or {}
    for each in manifest["inputs"]:
        each["layout"]["column"] = each.pop("field")[0]
    path.write_text(json.dumps(manifest))
    return right


def resumed(model, right, message, n_kept, **options):
    with pytest.warns(lp.LogprobeWarning, match=message):
        assert lp.score_corpus(model, "in.jsonl", "out", **options)["n_shards_resumed"] == n_kept
    pd.testing.assert_frame_equal(pd.read_parquet("out"), right)
    assert lp.score_corpus(model, "in.jsonl", "out", **options)["n_shards_resumed"] == len(right)


def test_only_the_shards_with_a_long_run(masked):
    right = as_first_release(masked, [*PLAIN, "acgt" * 20])
    resumed(masked, right, "1 of 3 finished shards again.*no longer masked as one word", 2)


def test_only_the_shards_with_an_added_token():
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.add_tokens(["ferry"])
    model = lp.load(tiny.module("gpt2"), tokenizer=tokenizer)
    resumed(model, as_first_release(model, PLAIN), "added tokens", 1)


def test_a_model_that_had_no_start_token():
    model = lp.load(tiny.module("gpt2"), tokenizer=tiny.masked_tokenizer())
    resumed(model, as_first_release(model, PLAIN, stored={"bos": False}), "tokens that its tokenizer puts first", 0)


def test_two_start_tokens_and_the_widest_stride():
    model = lp.load(tiny.module("gpt2"), tokenizer=tiny.starting_with(["<mask>", "<pad>"]))
    right = as_first_release(model, PLAIN, stored={"stride": 255}, stride=255)
    resumed(model, right, "tokens that its tokenizer puts first", 0, stride=255)


def test_a_model_that_was_run_wrongly(causal):
    resumed(causal, as_first_release(causal, PLAIN, wrong_by=0.1), "own forward pass", 0)


def test_what_no_correction_changes_is_kept_in_silence(causal):
    as_first_release(causal, PLAIN)
    assert lp.score_corpus(causal, "in.jsonl", "out")["n_shards_resumed"] == 2
