"""`logprobe compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.gathering import with_groups
from logprobe.cli.groups import Contexts, ModelChoice, PlottedOutput, SourceFlags, Windows, refuse_for_saved
from logprobe.cli.options import option
from logprobe.errors import LogprobeError, warn

if TYPE_CHECKING:
    from rich.console import RenderableType

By = Literal["model", "text", "word", "token"]


@with_groups
def compare(
    *,
    source: SourceFlags,
    contexts: Contexts,
    model: Annotated[
        list[str] | None, option("Model", "The reference, then each other model.", "--model", "-m")
    ] = None,
    dtype: Annotated[list[str] | None, option("Model", "One for all models, or one for each.")] = None,
    revision: Annotated[list[str] | None, option("Model", "One for all models, or one for each.")] = None,
    tokenizer: Annotated[str | None, option("Model", "One for all models. By default each has its own.")] = None,
    device: shared.Device = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    windows: Windows,
    by: Annotated[By | None, option("Output", "The table to write. By default a row for each model.")] = None,
    out: PlottedOutput,
    progress: shared.Progress = None,
) -> None:
    """Rank models by bits per byte on the same texts. Without -m, INPUT is two or more folders of saved scores."""
    from logprobe.scores.store import MANIFEST

    if not model and any(Path(each, MANIFEST).is_file() for each in source.inputs or []):
        refuse_for_saved(contexts, windows, dtype=dtype, revision=revision, tokenizer=tokenizer, text=source.text)
        destination = out.checked(more_formats=("html",))
        result = logprobe.compare([logprobe.open(each) for each in source.inputs or []])
    else:
        lists: list[list[Any]] = [model or [shared.DEFAULT_MODEL], revision or [None], dtype or [None]]
        if (count := max(map(len, lists))) < 2 or any(len(each) not in (1, count) for each in lists):
            raise LogprobeError(
                "Name two or more models with -m. Give --dtype and --revision once, or once for each: "
                "-m NAME --dtype float32 --dtype bfloat16 compares one model with itself."
            )
        texts = source.read(context_column=contexts.context_column)
        destination = out.checked(texts, more_formats=("html",))
        each = zip(*(values * (count // len(values)) for values in lists), strict=True)
        models = [
            ModelChoice(name, commit, device, kind, trust_remote_code, tokenizer).load() for name, commit, kind in each
        ]
        result = logprobe.compare(models, texts, **contexts.options, **windows, progress=progress)

    figures = [(row.verdict, row.sentence) for row in result.models.itertuples()]
    if destination.is_page:
        destination.deliver_page(result.to_html, result.texts, figures)
    elif by == "token" and result.tokens.empty:
        warn("Tokens are compared only between models that run in step on one vocabulary, so these are the words.")
        destination.deliver(result.words, figures)
    elif by is not None:
        destination.deliver(getattr(result, f"{by}s"), figures)
    else:
        destination.deliver(result.models, figures, _overview(result))
    destination.draw(result.plot)


def _overview(result: "logprobe.Comparison") -> "RenderableType":
    from rich.console import Group

    from logprobe.display import terminal

    models = result.models.sort_values("rank").rename(columns={"delta_bits_per_byte": "delta"})
    parts = [terminal.rows(models[["rank", "model", "bits_per_byte", "delta", "ci_low", "ci_high", "perplexity"]])]
    if len(shared_vocabulary := models.dropna(subset="kl_max")):
        columns = ["model", "kl", "kl_median", "kl_p99", "kl_max", "top1_agreement"]
        parts.append(terminal.rows(shared_vocabulary[columns]))
    places = result.disagreements(5).query("delta_bits != 0")[["model", "before", "word", "delta_bits"]]
    if len(places):
        places = places.assign(before=places.before.replace("", "(the start)")).iloc[:, int(len(models) == 2) :]
        parts.append(terminal.rows(places.rename(columns={"before": "they differ most after"})))
    return Group(*[piece for part in parts for piece in ("", part)][1:])
