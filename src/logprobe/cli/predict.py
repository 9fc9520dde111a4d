"""`logprobe predict`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.gathering import Takes, with_groups
from logprobe.cli.groups import Contexts, ModelChoice, Output, SourceFlags
from logprobe.cli.options import option

if TYPE_CHECKING:
    import pandas as pd


@with_groups
def predict(
    *,
    source: SourceFlags,
    choice: ModelChoice,
    k: Annotated[int, option("Prediction", "How many to list.", "-k", "--k", show_default=True)] = 10,
    unit: Annotated[
        Literal["token", "word"], option("Prediction", "Tokens, or whole words.", show_default=True)
    ] = "token",
    candidates: Annotated[
        list[str] | None, option("Prediction", "Your own words to weigh: is,are. Repeat it for words with commas.")
    ] = None,
    candidate_column: Annotated[
        list[str] | None, option("Prediction", "A column with each row's own candidate. May be repeated.")
    ] = None,
    norms: Annotated[
        bool, option("Prediction", "Weigh people's completions in cloze norms: Answer_1, Percent_1…", "--norms")
    ] = False,
    contexts: Contexts,
    scoring: Annotated[dict[str, Any], Takes("window", "markers", "temperature", "bos", "word_boundary")],
    out: Output,
    progress: shared.Progress = None,
) -> None:
    """List the likeliest next tokens or words, or the fillers of a ___, or weigh your own candidates."""
    from logprobe.inputs.passages import passages_of
    from logprobe.results.lines import first_prompt, input_lines

    texts = source.read(**contexts.roles)
    prompts = passages_of(texts, **contexts.options, use="prompts")
    destination = out.checked(texts)
    if candidates and len(candidates) == 1 and candidates[0].strip(", "):
        candidates = [word.strip() for word in candidates[0].split(",")]
    asked: dict[str, Any] = {"candidates": candidates, "candidate_column": candidate_column, "norms": norms}
    predictions = logprobe.predict(
        choice.load(), texts, k=k, unit=unit, **asked, **contexts.options, **scoring, progress=progress
    )
    figures = [("model", choice.model), *input_lines(prompts.settings | {"first_text": first_prompt(prompts)})]
    if norms:
        figures += _agreement_lines(predictions)
    destination.deliver(predictions, figures)


def _agreement_lines(predictions: "pd.DataFrame") -> list[tuple[str, str]]:
    from logprobe.core.wording import number, plural
    from logprobe.results.rows import our_column

    names = ["text_id", "share", "probability"]
    table = predictions[[our_column(predictions, name) for name in names]].set_axis(names, axis=1).dropna()
    pearson, spearman = (table.corr(method).share.probability for method in ("pearson", "spearman"))
    return [
        ("input", f"{plural(table.text_id.nunique(), 'text')}, {plural(len(table), 'completion')}"),
        ("correlation", f"of share and probability: Pearson {number(pearson)}, Spearman {number(spearman)}"),
    ]
