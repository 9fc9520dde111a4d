"""`logprobe train`."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.gathering import Takes, with_groups
from logprobe.cli.groups import RegionFlags, SourceFlags
from logprobe.cli.options import option
from logprobe.core.errors import LogprobeError


@dataclass(frozen=True)
class TrainingFlags:
    kind: Annotated[Literal["causal", "masked", "mlp"] | None, option("Model", "By default causal.")] = None
    size: Annotated[
        Literal["tiny", "small", "base"], option("Model", "Sets dimensions, batch and steps.", show_default=True)
    ] = "tiny"
    tokenizer: Annotated[str | None, option("Model", "char (the default), bpe, or a hub name or folder.")] = None
    from_model: Annotated[
        str | None, option("Model", "A hub name or folder to fine-tune.", "--from", "--from-model")
    ] = None
    vocab_size: Annotated[int | None, option("Model", "The most tokens of a char or bpe tokenizer.")] = None
    width: Annotated[int | None, option("Model", "The size of the hidden state.")] = None
    heads: Annotated[int | None, option("Model", "Attention heads, or an MLP's matrices over positions.")] = None
    layers: Annotated[int | None, option("Model", "The number of blocks.")] = None
    feed_forward: Annotated[int | None, option("Model", "Hidden features of a feed-forward layer.")] = None
    context_length: Annotated[int | None, option("Model", "The most tokens seen at once. By default prompts fit.")] = (
        None
    )
    head_bias: Annotated[bool, option("Model", "Give a causal model's head a bias.", "--head-bias")] = False
    steps: Annotated[int | None, option("Training", "By default the size's, or fewer on a short text.")] = None
    batch_size: Annotated[int | None, option("Training", "Windows of text in a step, over all processes.")] = None
    learning_rate: Annotated[float | None, option("Training", "By default 0.003, or 0.0001 with --from.")] = None
    mask_probability: Annotated[float | None, option("Training", "A masked model's share to predict (0.15).")] = None
    held_out: Annotated[
        float, option("Training", "The share of the input that is kept for validation.", show_default=True)
    ] = 0.1
    eval_every: Annotated[int | None, option("Training", "Steps between validations. By default a tenth.")] = None
    eval_tokens: Annotated[
        int, option("Training", "The most held-out tokens that a validation reads.", show_default=True)
    ] = 32_768
    seed: Annotated[int, option("Training", "Fixes all that is random.", show_default=True)] = 0
    device: shared.Device = None
    precision: Annotated[
        str | None, option("Hardware", "float32, bfloat16 or float16. By default mixed on CUDA alone.")
    ] = None
    micro_batch_size: Annotated[int | None, option("Hardware", "The most windows in one pass, to save memory.")] = None


@with_groups
def train(
    *,
    source: SourceFlags,
    context_column: shared.ContextColumns = None,
    layout: RegionFlags,
    validation: Annotated[
        list[str] | None, option("Input", "A file to validate on, read like the input. May be repeated.")
    ] = None,
    training: TrainingFlags,
    reading: Annotated[dict[str, Any], Takes("markers")],
    output: Annotated[Path | None, option("Output", "The folder for the model and its run.", "--output", "-o")] = None,
    progress: shared.Progress = None,
) -> None:
    """Train or fine-tune a causal, masked or MLP model. The same command again continues a stopped run."""
    from logprobe.lab.training.source import strings_in

    if output is None:
        raise LogprobeError("Training needs a folder to write to. Add -o FOLDER.")
    sources, options = source.parts()
    options |= {"context_column": context_column, **asdict(layout)}
    texts = strings_in(sources, output, **options)
    if progress is not False:
        texts = _showing_first(texts)
    held_out = strings_in(validation, output, **options) if validation else None
    logprobe.train(texts, output, validation=held_out, **asdict(training), **reading, progress=progress is not False)


def _showing_first(examples: Iterator[Any]) -> Iterator[Any]:
    """Say what the first example is if it has a prompt, which may have been inferred."""
    from logprobe.cli.output import tell
    from logprobe.lab.training.examples import Prompted
    from logprobe.results.lines import first_text, input_lines

    for number, example in enumerate(examples):
        if number == 0 and isinstance(example, Prompted) and example.prompt:
            tell(input_lines({"context": example.prompt, "first_text": first_text(example.prompt, example.answer)}))
        yield example
