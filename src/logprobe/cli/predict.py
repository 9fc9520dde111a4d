"""`logprobe predict`."""

from typing import Annotated, Any

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.gathering import Takes, with_groups
from logprobe.cli.groups import Contexts, ModelChoice, Output, SourceFlags
from logprobe.cli.options import option


@with_groups
def predict(
    *,
    source: SourceFlags,
    choice: ModelChoice,
    k: Annotated[int, option("Prediction", "How many tokens to list.", "-k", "--k", show_default=True)] = 10,
    candidates: Annotated[
        list[str] | None, option("Prediction", "Your own words to weigh: is,are. Repeat it for words with commas.")
    ] = None,
    contexts: Contexts,
    scoring: Annotated[dict[str, Any], Takes("window", "markers", "temperature", "bos", "word_boundary")],
    out: Output,
    progress: shared.Progress = None,
) -> None:
    """List the likeliest next tokens, or the fillers of a ___, or weigh your own candidates."""
    texts = source.read(**contexts.roles)
    destination = out.checked(texts)
    if candidates and len(candidates) == 1 and candidates[0].strip(", "):
        candidates = [word.strip() for word in candidates[0].split(",")]
    predictions = logprobe.predict(
        choice.load(), texts, k=k, candidates=candidates, **contexts.options, **scoring, progress=progress
    )
    destination.deliver(predictions, [("model", choice.model)])
