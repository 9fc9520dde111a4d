"""Shards that the first release wrote, and whose scores a correction has changed since."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from logprobe.corpus.folder import shard_path
from logprobe.corpus.manifest import Manifest, manifest_path
from logprobe.corpus.scorer import Scorer, scorer_for
from logprobe.corpus.shard import Run
from logprobe.files.writing.atomic import write_text
from logprobe.ragged import changes
from logprobe.scoring.job import Job
from logprobe.tokens.encoding import encode

_TEXTS_AT_ONCE = 256
_N_SAMPLES = 4
_TOLERANCE = 2e-3  # nats a token. Either run may be half as far from the model's own forward pass.
_TOLERANCE_IN_HALF = 0.05


def with_corrected_settings(manifest: Manifest, now: dict[str, Any]) -> Manifest:
    """`bos` and `stride` as the same command resolves them now, if the tokenizer has start tokens of its own."""
    if not now["n_own_start_tokens"]:
        return manifest
    settings = dict(manifest.settings)
    settings["stride"] = min(settings["stride"], settings["window"] - now["n_own_start_tokens"])
    if not now["has_bos_or_eos"]:
        settings["bos"] = True
    return replace(manifest, settings=settings)


def store_settings(folder: Path, manifest: Manifest) -> None:
    """All else in the file stays as its version has it."""
    stored = json.loads(manifest_path(folder).read_bytes())
    settings = {name: manifest.settings[name] for name in stored["settings"]}
    if settings != stored["settings"]:
        write_text(manifest_path(folder), json.dumps(stored | {"settings": settings}))


def why_outdated(run: Run, number: int) -> str | None:
    """What has changed for that shard's texts, if anything has."""
    columns = [run.manifest.column, run.manifest.columns["logprob"]]
    with scorer_for(run.recipe) as scorer, pq.ParquetFile(shard_path(run.folder, number)) as file:
        if scorer.description["n_own_start_tokens"]:
            return "a text now starts with the tokens that its tokenizer puts first"
        for i, batch in enumerate(file.iter_batches(_TEXTS_AT_ONCE, columns=columns)):
            texts, logprobs = (batch[name].to_pylist() for name in columns)
            if reason := _why_cut_otherwise(scorer, texts):
                return reason
            if i == 0 and _scores_differ(scorer, texts, logprobs):
                return "the model now runs exactly as its own forward pass does"
    return None


def _why_cut_otherwise(scorer: Scorer, texts: list[str]) -> str | None:
    vocabulary = scorer.backend.vocabulary
    masks_words = scorer.description["settings"]["method"] in ("word-l2r", "whole-word")
    if vocabulary.plain is not None and not masks_words:
        return None
    job = scorer.prepare(texts)
    if vocabulary.plain is None and _lost_added_tokens(job):
        return "the tokenizer's added tokens are now used"
    if masks_words:
        uncut = encode(vocabulary, texts, None).word
        if not np.array_equal(changes(uncut), changes(job.encoded.word)):
            return "a long run without spaces is no longer masked as one word"
    return None


def _lost_added_tokens(job: Job) -> bool:
    tokenizer = job.backend.vocabulary.tokenizer
    tokens = (tokenizer.tokenize(text, split_special_tokens=True) for text in job.passages.texts if text.strip())
    ids = [number for each in tokens for number in tokenizer.convert_tokens_to_ids(each)]
    return ids != job.encoded.ids.tolist()


def _scores_differ(scorer: Scorer, texts: list[str], logprobs: list[float | None]) -> bool:
    """A few texts show a fault in how the model itself was run, such as a shortcut that is now rejected."""
    stored = np.array(logprobs[:_N_SAMPLES], float)
    now = scorer.prepare(texts[:_N_SAMPLES]).score().texts
    is_half = scorer.description["model"]["dtype"] in ("float16", "bfloat16")
    tolerance = _TOLERANCE_IN_HALF if is_half else _TOLERANCE
    return not np.allclose(now.logprob, stored, rtol=0, atol=tolerance * now.n_scored.to_numpy(), equal_nan=True)
