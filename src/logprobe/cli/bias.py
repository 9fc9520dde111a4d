"""`logprobe bias`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.gathering import Takes, with_groups
from logprobe.cli.groups import BiasChoice, ModelChoice, PlottedOutput, SourceFlags
from logprobe.cli.options import option
from logprobe.core.errors import LogprobeError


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
    from logprobe.analyses.bias.measure import bias_sentence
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


_JUDGE = "HuggingFaceTB/SmolLM2-135M"


@with_groups
def generate(
    *,
    source: SourceFlags,
    choice: ModelChoice,
    steering: BiasChoice,
    max_new_tokens: Annotated[int, option("Sampling", "The longest continuation.", show_default=True)] = 60,
    temperature: Annotated[float, option("Sampling", "Divides the logits. 0 is greedy.", show_default=True)] = 1.0,
    top_k: Annotated[int, option("Sampling", "Sample from this many of the likeliest tokens.")] = 0,
    top_p: Annotated[float, option("Sampling", "Sample from this much probability.", show_default=True)] = 0.9,
    seed: Annotated[int, option("Sampling", "Makes it repeatable.", show_default=True)] = 0,
    reading: Annotated[dict[str, Any], Takes("markers")],
    sweep: Annotated[
        bool,
        option("Sweep", "Take INPUT as human texts, and find the scale that continues them most alike.", "--sweep"),
    ] = False,
    judge: Annotated[
        str | None, option("Sweep", f"The model whose perplexity is quality. By default {_JUDGE}.")
    ] = None,
    bias_scales: Annotated[str | None, option("Sweep", "By default 1,0.9,0.8,0.7,0.6,0.5.")] = None,
    temperatures: Annotated[str | None, option("Sweep", "By default 0.9,1.05,1.1,1.2.")] = None,
    prompt_tokens: Annotated[int | None, option("Sweep", "How much of a text is the prompt. By default 16.")] = None,
    out: PlottedOutput,
    progress: shared.Progress = None,
) -> None:
    """Continue prompts, with the head's frequency bias turned down or up."""
    from logprobe.analyses.bias.generate import generation_lines
    from logprobe.cli.inputs import numbers
    from logprobe.inputs.documents import make_documents
    from logprobe.results.display import terminal

    if not sweep and any(each is not None for each in (judge, bias_scales, temperatures, prompt_tokens, out.plot)):
        raise LogprobeError("--judge, --bias-scales, --temperatures, --prompt-tokens and --plot need --sweep. Add it.")
    if sweep and (steering.bias_scale != 1 or temperature != 1):
        raise LogprobeError("A sweep sets the scale and the temperature itself. Give --bias-scales and --temperatures.")
    grids = {
        "bias_scales": numbers("--bias-scales", bias_scales),
        "temperatures": numbers("--temperatures", temperatures),
    }
    texts = source.read()
    destination = out.checked(texts)
    model = choice.load()
    common: Any = {"max_new_tokens": max_new_tokens, "top_k": top_k, "top_p": top_p, "seed": seed}
    common |= {"bias": steering.chosen(model), "progress": progress}

    if not sweep:
        common |= reading
        result = logprobe.generate(model, texts, bias_scale=steering.bias_scale, temperature=temperature, **common)
        prompts = make_documents(texts, None, None, use="prompts").texts or [""] * len(result.continuations)
        spaced = zip(prompts, result.continuations, strict=True)
        prompts = [prompt.rstrip(" ") if new.startswith(" ") else prompt for prompt, new in spaced]
        picture = terminal.continued(prompts, result.continuations)
        return destination.deliver(result.table, generation_lines(result.summary, result.settings), picture)
    common |= {name: values for name, values in grids.items() if values}
    if prompt_tokens is not None:
        common["prompt_tokens"] = prompt_tokens
    referee = replace(choice, model=judge or _JUDGE, revision=None, tokenizer=None, context_length=None)
    swept = logprobe.sweep(model, texts, judge=referee.load(), **common)
    brief = swept.table[["method", "value", "distinct_1", "distinct_2", "repetition", "perplexity", "distance"]]
    figures = [(name, swept.settings[name]) for name in ("model", "judge", "bias")]
    figures += [("prompts", f"{swept.summary['n_prompts']:,}"), ("result", swept.summary["sentence"])]
    destination.deliver(swept.table, figures, terminal.rows(brief))
    destination.draw(swept.plot)
