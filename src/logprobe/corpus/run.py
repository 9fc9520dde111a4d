"""The steps of a run: begin or resume a manifest, score the shards that are missing, and add up."""

import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from logprobe.core.errors import LogprobeError, warn
from logprobe.core.statistics import exp
from logprobe.core.wording import plural
from logprobe.corpus.changes import changed_content, changed_model, paired, refuse
from logprobe.corpus.cluster import Cluster
from logprobe.corpus.folder import Counts, finished, set_aside_path
from logprobe.corpus.manifest import Manifest, options_of, read_manifest, write_manifest
from logprobe.corpus.progress import announce_reading, corpus_progress
from logprobe.corpus.released import note_lost_records
from logprobe.corpus.resuming import changed_scores, is_intact, set_aside_in
from logprobe.corpus.scorer import Recipe, added_settings, describe
from logprobe.corpus.shard import Run, Shard, score_shard
from logprobe.corpus.survey import (
    check_losses,
    in_groups,
    schema_of,
    share_out,
    survey,
    usual_shard_bytes,
    warn_of_guesses,
)
from logprobe.engine.identity import describe_changes
from logprobe.io.columns import free_name
from logprobe.io.names import without_secrets
from logprobe.io.options import ReadOptions
from logprobe.io.sources import Source, sha256_of
from logprobe.results.display.terminal import progress_bar
from logprobe.scoring.options import Options

Result = TypeVar("Result")


def begin(
    cluster: Cluster,
    folder: Path,
    sources: list[Source],
    reading: ReadOptions,
    recipe: Recipe,
    tokens: bool,
    progress: bool | None,
    shard_bytes: int | None,
) -> Manifest:
    shard_bytes = shard_bytes or usual_shard_bytes(sources, cluster.n_workers)
    read = partial(survey, reading=reading, shard_bytes=shard_bytes)
    # The first file, and then the model, so that a mistake in either shows before a long reading.
    surveys = for_each(cluster, read, sources[:1], "Reading", progress)
    if len(sources) == 1:
        schema_of(list(surveys.values()))
    check_losses(list(surveys.values()))
    description = _description(cluster, recipe)
    surveys |= for_each(cluster, read, sources[1:], "Reading", progress)
    ordered = [surveys[source.url] for source in sources]
    schema = schema_of(ordered)
    check_losses(ordered, description["why_no_chat"])
    is_chat = any(each.n_conversations for each in ordered) and not description["why_no_chat"]
    if recipe.additions.needs_context and not (is_chat or recipe.contexts.names or recipe.contexts.context):
        raise LogprobeError("'ifd' and context_gain need a context or a conversation. Name one with context_column=.")
    warn_of_guesses(ordered)
    taken = {name.lower() for name in schema.names}  # SQL doesn't tell cases apart
    ours = ["file", "row", "text_id", *description["columns"], "line"]
    manifest = Manifest(
        id=secrets.token_hex(16),
        model=description["model"],
        settings=_settings(description, is_chat) | {"tokens": tokens, "chat": is_chat},
        reading=reading,
        schema=schema,
        columns={name: free_name(name, taken) for name in ours},
        versions=description["versions"],
        inputs=share_out(ordered, shard_bytes, folder),
    )
    write_manifest(folder, manifest)
    return manifest


def resume(
    cluster: Cluster,
    folder: Path,
    sources: list[Source],
    reading: ReadOptions,
    recipe: Recipe,
    tokens: bool,
    progress: bool | None,
) -> Manifest:
    """The stored manifest, with its inputs where they are now."""
    manifest = read_manifest(folder)
    if manifest.version == 1 and reading.encoding == "utf-8":  # which it stored as the default
        reading = replace(reading, encoding=None)
    plain = Recipe("", "", {}, Options(markers=False, word_boundary=False))
    manifest = replace(manifest, settings=asdict(plain.options) | added_settings(plain, {}) | manifest.settings)
    before = options_of(manifest.reading) | manifest.settings
    refuse(folder, describe_changes(before, options_of(reading) | asdict(recipe.contexts) | {"tokens": tokens}))
    pairs = paired(manifest.inputs, sources, folder)
    refuse(folder, changed_content(pairs, lambda files: for_each(cluster, sha256_of, files, "Checking", progress)))
    now = _description(cluster, recipe)
    settings = _settings(now, manifest.settings.get("chat", False))
    refuse(folder, changed_model(manifest.model, now["model"]) or describe_changes(manifest.settings, settings))
    inputs = [replace(old, source=replace(new, name=without_secrets(old.source.name))) for old, new in pairs]
    manifest = replace(manifest, inputs=inputs)
    if manifest.version == 1:
        note_lost_records(manifest)
    return manifest


def score_shards(
    cluster: Cluster, folder: Path, manifest: Manifest, recipe: Recipe, progress: bool | None
) -> dict[str, Any]:
    shards = [
        Shard(number, [(replace(each, pieces=[]), piece) for each, piece in pieces])
        for number, pieces in enumerate(manifest.shards())
    ]
    on_disk = partial(finished, folder, manifest.id, len(shards))
    run = Run(folder.resolve(), replace(manifest, inputs=[]), recipe)
    before = _kept(cluster, run, shards, on_disk(), progress)
    missing = [shard for shard in shards if shard.number not in before]
    n_read = sum(shard.n_records for shard in shards)
    n_done = n_read - sum(shard.n_records for shard in missing)
    with corpus_progress(n_read, n_done, sum(shard.n_bytes for shard in missing), progress) as advance:
        is_here = cluster.client is None  # then each batch is reported, and not only each shard
        if is_here:
            run = replace(run, report=advance)
        try:
            for shard, counts in cluster.map(partial(score_shard, run), missing):
                if is_here:
                    advance(Counts(n_set_aside=counts.n_set_aside), 0)
                else:
                    advance(counts, shard.n_bytes)
        except LogprobeError as error:
            raise LogprobeError(f"{error} Finished shards are kept, and the same command resumes.") from error

    after = on_disk()  # and not what workers said
    if len(after) < len(shards):
        raise LogprobeError(
            f"{len(shards) - len(after):,} of the shards that were written are not in {folder}. "
            "Choose a folder that all workers share, or if this is one, run the same command again."
        )
    total = sum(after.values(), Counts())
    _report_set_aside(run, manifest, after)
    _warn_of(manifest, total)
    summary = {
        "n_files": len(manifest.inputs),
        "n_shards": len(shards),
        "n_shards_resumed": len(before),
        "n_read": n_read,
        **asdict(total),
    }
    if not total.n_scored:
        return summary | {"logprob": None, "perplexity": None}
    return summary | {"perplexity": float(exp(-total.logprob / total.n_scored))}


def _kept(cluster: Cluster, run: Run, shards: list[Shard], found: dict[int, Counts], progress: bool | None) -> set[int]:
    """Return the finished shards that are intact. Refuse the run if a few of their documents now get other scores."""
    kept = set()
    with progress_bar("Checking shards", progress) as report:
        for i, ((number, _), is_whole) in enumerate(cluster.map(partial(is_intact, run), found.items()), 1):
            if is_whole:
                kept.add(number)
            report(i, len(found))
    if scored := [shards[number] for number in sorted(kept) if found[number].n_scored]:
        spread = {each.number: each for each in (scored[0], scored[len(scored) // 2], scored[-1])}
        for _, changes in cluster.map(partial(changed_scores, run), [list(spread.values())]):
            refuse(run.folder, changes)
    return kept


def _settings(description: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    return dict(description["settings"] | (description["for_chats"] if is_chat else {}))


def _description(cluster: Cluster, recipe: Recipe) -> dict[str, Any]:
    """Every worker is asked, so that all load the model at the same time."""
    return [description for _, description in cluster.map(describe, [recipe] * max(1, cluster.n_workers))].pop()


def for_each(
    cluster: Cluster, function: Callable[[Source], Result], sources: list[Source], label: str, progress: bool | None
) -> dict[str, Result]:
    """The function's result for each file, by its URL."""
    results: dict[str, Result] = {}
    done = 0
    total = sum(source.size for source in sources)
    announce_reading(label, len(sources), total, progress)
    with progress_bar(label, progress) as report:
        for group, found in cluster.map(partial(_by_url, function), in_groups(sources)):
            results |= found
            done += sum(source.size for source in group)
            report(done, total)
    return results


def _by_url(function: Callable[[Source], Result], sources: list[Source]) -> dict[str, Result]:
    return {source.url: function(source) for source in sources}


def _report_set_aside(run: Run, manifest: Manifest, shards: dict[int, Counts]) -> None:
    """What the model refuses, such as a conversation that its template can't take, shows only in the scoring."""
    lost = Counter[str]()
    firsts: dict[str, str] = {}
    for number in (number for number, counts in shards.items() if counts.n_set_aside):
        for row in set_aside_in(run, number):
            lost[row["file"]] += 1
            where = f"row {row['row']:,}" if row["line"] is None else f"line {row['line']:,}"
            firsts.setdefault(row["file"], f"The first is {row['file']}, {where}: {row['reason']}.")
    listed_in = f"set aside, and listed in {set_aside_path(run.folder, 0).parent}."
    sizes = Counter[str]()
    for each in manifest.inputs:
        sizes[each.source.name] += each.n_records
    for name, n_records in sizes.items():
        if 2 * lost[name] > n_records and manifest.version > 2:  # earlier versions took such files
            raise LogprobeError(
                f"{lost[name]:,} of the {plural(n_records, 'record')} of {name} were {listed_in} {firsts[name]} "
                "The others are scored. Correct the file, and score it into a new folder."
            )
    if lost:
        warn(f"{plural(lost.total(), 'record')} {listed_in} {next(iter(firsts.values()))}")


def _warn_of(manifest: Manifest, total: Counts) -> None:
    if total.n_marked:
        warn(
            f"A special token is typed in {plural(total.n_marked, 'document')}, and is read as ordinary characters. "
            "If a template put it there, score into a new folder with markers=True."
        )
    if total.n_left_out:
        warn(
            f"The chat template leaves out {plural(total.n_left_out, 'part')} of the conversations, such as tools or "
            "reasoning. logprobe score on a few of them says which."
        )
    settings = manifest.settings
    if total.n_cut:
        warn(
            f"The context is cut for {plural(total.n_cut, 'document')}, because a window holds {settings['window']:,} "
            "tokens. It loses its start."
        )
    if total.n_gaps:
        warn(
            f"The server gave no value for a very unlikely token in {plural(total.n_gaps, 'document')}, which makes "
            "their scores too good. They have an n_scored below their n_tokens, and filter removes them."
        )
    if manifest.model["kind"] == "encoder-decoder" and not (manifest.reading.named[1:] or settings["context"]):
        warn("An encoder-decoder scores the answer to a source, and there is none. Name it with context_column=.")
    if total.n_unknown:
        warn(
            f"The tokenizer of {manifest.model['name']} has no token for {plural(total.n_unknown, 'part')} of the "
            f"corpus, which makes scores too good. The column {manifest.columns['n_unknown']} counts them."
        )
