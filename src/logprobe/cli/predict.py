"""`logprobe predict`."""

from typing import Annotated

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.groups import Contexts, ModelChoice, Output, SourceFlags, with_groups
from logprobe.cli.options import option
from logprobe.text.texts import arrangement_of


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
    window: shared.Window = None,
    temperature: shared.Temperature = 1.0,
    bos: shared.Bos = None,
    word_boundary: shared.WordBoundary = False,
    out: Output,
    progress: shared.Progress = None,
) -> None:
    """List the likeliest next tokens, or the fillers of a ___, or weigh your own candidates."""
    texts = source.read(context_column=contexts.context_column)
    destination = out.checked(arrangement_of(texts).table.paths)
    if candidates and len(candidates) == 1 and candidates[0].strip(", "):
        candidates = [word.strip() for word in candidates[0].split(",")]
    predictions = logprobe.predict(
        choice.load(),
        texts,
        k=k,
        candidates=candidates,
        **contexts.options,
        window=window,
        bos=bos,
        temperature=temperature,
        word_boundary=word_boundary,
        progress=progress,
    )
    destination.deliver(predictions, [("model", choice.model)])
