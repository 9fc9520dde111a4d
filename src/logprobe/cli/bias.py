"""`logprobe bias`."""

from typing import Annotated, Any, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.gathering import Takes, with_groups
from logprobe.cli.groups import ModelChoice, PlottedOutput, SourceFlags
from logprobe.cli.options import option


@with_groups
def bias(
    *,
    source: SourceFlags,
    choice: ModelChoice,
    windows: Annotated[dict[str, Any], Takes("window", "stride")],
    by: Annotated[
        Literal["bias", "token"] | None, option("Output", "The table to write. By default the biases.")
    ] = None,
    out: PlottedOutput,
    progress: shared.Progress = None,
) -> None:
    """Measure how far the biases of a model's head encode the word frequencies of a corpus. -o FILE.html: a report."""
    from logprobe.analyses.bias.result import bias_sentence
    from logprobe.results.display import terminal
    from logprobe.results.lines import input_lines

    texts = source.read()
    destination = out.checked(texts, more_formats=("html",))
    result = logprobe.head_bias(choice.load(), texts, **windows, progress=progress)

    figures = [
        ("model", choice.model),
        ("corpus", "{n_tokens:,} tokens, {n_types:,} different".format(**result.summary)),
        *input_lines(result.settings),
    ]
    extremes = result.extremes(8)
    for row in result.table.itertuples():
        figures.append((row.bias, bias_sentence(row, result.settings)))
        for way, own in extremes[extremes.bias == row.bias].groupby("direction"):
            figures.append((f"  {way}", " ".join(map(repr, own.token))))
    if destination.is_page:
        destination.deliver_page(result.to_html, result.tokens, figures)
    elif by == "token":
        destination.deliver(result.tokens, figures)
    else:
        brief = result.table[["bias", "spearman", "kl_with", "kl_without", "isotropy_with", "isotropy_without"]]
        destination.deliver(result.table, figures, terminal.rows(result.table if by else brief))
    destination.draw(result.plot)
