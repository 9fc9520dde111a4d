"""`logprobe audit`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from logprobe.cli import options as shared
from logprobe.cli.gathering import with_groups
from logprobe.cli.groups import PlottedOutput
from logprobe.cli.options import option
from logprobe.core.errors import LogprobeError, first_line


@with_groups
def audit(
    *,
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A hub name, a folder, or file.py:factory, a function that returns a model or (model, example).",
            show_default=False,
        ),
    ] = None,
    model: Annotated[
        str | None, option("Model", f"The same as MODEL. By default {shared.DEFAULT_MODEL}.", "--model", "-m")
    ] = None,
    revision: shared.Revision = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    length: Annotated[
        int | None, option("Example", "Positions to try one by one in a language model. By default 32.")
    ] = None,
    padding: Annotated[bool, option("Example", "Also try a language model with left padding.", "--padding")] = False,
    packed: Annotated[
        bool, option("Example", "Pack a language model's rows with documents whose position ids restart.", "--packed")
    ] = False,
    separator: Annotated[
        int | None, option("Example", "The id of a token that ends a document: check that documents stay apart.")
    ] = None,
    shape: Annotated[str | None, option("Example", "Try random floats of this shape, such as 4,16,8.")] = None,
    vocabulary: Annotated[int | None, option("Example", "With --shape: try ids below this number instead.")] = None,
    time_dim: Annotated[int | None, option("Example", "The axis of positions. By default 1.")] = None,
    batch_dim: Annotated[int | None, option("Example", "The axis of rows. By default 0, or 1 if time is 0.")] = None,
    training: Annotated[
        bool | None, option("Audit", "Also try training mode, as by default.", "--training/--no-training")
    ] = None,
    seed: Annotated[int, option("Audit", "Fixes the inputs and every random draw.", show_default=True)] = 0,
    out: PlottedOutput,
) -> None:
    """Test whether a model sees the future, other rows, padding or other documents. Exits with 1 if it does, and
    with 2 if the audit could not have seen a leak."""
    from logprobe.engine.torch.numerics import seeded
    from logprobe.lab.audit import sources
    from logprobe.lab.audit.audit import check_seed, named_audit
    from logprobe.lab.audit.dependence import grid
    from logprobe.lab.audit.report import audit_lines

    if target and model:
        raise LogprobeError(f"Both {target} and -m {model} name a model. Give one.")
    name = target or model or shared.DEFAULT_MODEL
    check_seed(seed)
    if sources.is_factory(name) and (revision or device or dtype or trust_remote_code):
        raise LogprobeError("The Model options are for a hub name or a folder. Set them in the factory.")
    makes_tokens = length is not None or padding or packed
    if (shape and makes_tokens) or (vocabulary is not None and not shape):
        raise LogprobeError(
            "Use --length, --padding and --packed for a language model, or --shape and --vocabulary for another."
        )
    if packed and (padding or separator is not None):
        raise LogprobeError("--packed makes rows of its own. Try --padding or --separator in another run.")
    if shape and separator is not None and not 0 <= separator < (vocabulary or 0):
        raise LogprobeError(f"--separator {separator} must be an id below --vocabulary. Give both.")
    destination = out.checked(more_formats=("html",))

    with redirect_stdout(sys.stderr), seeded(seed):  # what the user's code prints is not data
        if sources.is_factory(name):
            arguments = sources.from_factory(name)
        else:
            loading: dict[str, Any] = {"device": device, "dtype": dtype, "revision": revision}
            arguments = {"model": sources.from_hub(name, **loading, trust_remote_code=trust_remote_code)}
        given = {"time_dim": time_dim, "batch_dim": batch_dim, "separator": separator, "training": training}
        if time_dim == 0 and batch_dim is None and arguments.get("batch_dim", 0) == 0:
            given["batch_dim"] = 1
        arguments |= {key: value for key, value in given.items() if value is not None}
        separator = arguments.get("separator")
        if shape:
            example = _random(arguments["model"], shape, vocabulary)
            arguments["example"] = sources.separated(example, separator, arguments.get("time_dim", 1))
        elif makes_tokens:
            arguments["example"] = _tokens(arguments["model"], length, padding, packed, separator, seed)
        result = named_audit(name, **arguments, seed=seed)

    if destination.is_page:
        destination.deliver_page(result.to_html, result.checks, audit_lines(result))
    else:
        destination.deliver(result.checks, audit_lines(result), grid(result.dependence))
    destination.draw(result.plot)
    if result.leaks:  # an inconclusive audit raises here, which ends with status 2
        raise typer.Exit(1)


def _random(model: Any, shape: str, vocabulary: int | None) -> Any:
    """On the model's device, and in its type."""
    import torch

    from logprobe.engine.torch.modules import device_and_dtype

    if vocabulary is not None and vocabulary < 2:
        raise LogprobeError(f"--vocabulary {vocabulary} leaves no other id to change one to. Give 2 or more.")
    device = dtype = None
    if isinstance(model, torch.nn.Module) and list(model.parameters()):
        device, dtype = device_and_dtype(model)
    try:
        sizes = [int(size) for size in shape.split(",")]
        if vocabulary is None:
            return torch.randn(sizes, dtype=dtype, device=device)
        return torch.randint(vocabulary, sizes, device=device)
    except (RuntimeError, TypeError, ValueError) as error:
        raise LogprobeError(f"Can't use --shape {shape} ({first_line(error)}). Give sizes such as 4,16,8.") from error


def _tokens(model: Any, length: int | None, padding: bool, packed: bool, separator: int | None, seed: int) -> Any:
    import torch

    from logprobe.lab.audit import sources

    if length is not None and length < 2:
        raise LogprobeError(f"--length {length} leaves no future to change. Give 2 or more.")
    ids = sources.trial_ids(model, length, seed, separator=separator)
    if packed and sources.is_encoder_decoder(model):
        raise LogprobeError("--packed is for a model without an encoder. Leave it out.")
    if packed:
        return sources.packed(ids)
    if not padding:
        return ids
    mask = torch.ones_like(ids)
    mask[1, : max(1, ids.shape[1] // 4)] = 0
    example = {"input_ids": ids, "attention_mask": mask}
    if sources.is_encoder_decoder(model):
        example["decoder_attention_mask"] = mask
    return example
