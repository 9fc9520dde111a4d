"""`logprobe.load`, which chooses the back end. A back end's library is imported only when it is chosen."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from logprobe.core.errors import LogprobeError
from logprobe.engine.files import check_trained, model_format
from logprobe.engine.options import LoadOptions
from logprobe.engine.protocol import Backend, Model, backend_of

if TYPE_CHECKING:
    import torch

ModelLike = Model | LoadOptions | str | os.PathLike[str]


def load(
    model: "str | os.PathLike[str] | torch.nn.Module",
    *,
    tokenizer: Any = None,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype | None" = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    context_length: int | None = None,
    name: str | None = None,
) -> Model:
    """Load a language model: causal, masked or an encoder-decoder.

    Args:
        model: A hub name or a folder, of a model or of a peft adapter; a GGUF, ARPA or KenLM file; a server's address;
            or a module of your own that takes token ids and returns logits. A module and its tokenizer are never
            altered: they keep their device, dtype, mode and vocabulary. If you change them later, they are scored as
            they are then.
        tokenizer: A tokenizer, or its name or folder. By default the model's own. For an n-gram model, a SentencePiece
            file, with "ccnet:" before it for CCNet's normalisation.
        device: By default CUDA if there is one, else MPS, else the CPU. "auto" spreads the model over all GPUs. Layers
            that don't fit are fetched as they are needed.
        dtype: The type of the arithmetic: "float32" (the default), "bfloat16", "float16", "float64", or "auto" for the
            checkpoint's. Weights stay as they are stored. For a GGUF file, the precision of attention alone.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Allow a model to run the Python code in its repository.
        context_length: The most tokens that the model takes at once. By default what its config says.
        name: What to call the model in results.
    """
    if name is not None and not (isinstance(name, str) and name.strip()):
        wording = "name must be a word or two to call the model by, not {given!r}."
        raise LogprobeError(wording, kind="bad value", option="name", given=name)
    options = LoadOptions(
        tokenizer=tokenizer,
        device=device,
        dtype=dtype,
        revision=revision,
        trust_remote_code=trust_remote_code,
        context_length=context_length,
        name=name,
    )
    with _gc_paused():
        if isinstance(model, str | os.PathLike):
            return Model(_load_backend(options.replace(model=os.fspath(model))))
        from logprobe.engine.torch.loading import wrap_module

        return Model(wrap_module(model, options))


def _load_backend(options: LoadOptions) -> Backend:
    match model_format(options.model):
        case "server":
            from logprobe.engine.server.backend import load_server

            return load_server(options)
        case "gguf":
            from logprobe.engine.gguf.backend import load_gguf

            return load_gguf(options)
        case "ngram":
            from logprobe.engine.ngram import load_ngram

            return load_ngram(options)
    check_trained(options.model)
    from logprobe.engine.torch.loading import load_transformers

    return load_transformers(options)


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause the garbage collector, which would search the million objects of torch and transformers many times."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this counts them as old without a search, and old ones are seldom searched
            gc.freeze()
            gc.unfreeze()
        if was_on:
            gc.enable()


def as_backend(model: object) -> Backend:
    """Return the back end of a `ModelLike`, loading it if need be."""
    if isinstance(model, LoadOptions):
        model = load(**dict(model))
    if isinstance(model, str | os.PathLike):
        model = load(model)
    if not isinstance(model, Model):
        raise LogprobeError(
            f"The first argument is the model, not a {type(model).__name__}. "
            "Pass a name, or what logprobe.load(module, tokenizer=tokenizer) returns.",
            kind="no model",
        )
    return backend_of(model)


def as_backends(models: Sequence[object]) -> list[Backend]:
    """Return the back ends of several models. Those of transformers share a base, and the memory, where they can."""
    given = [LoadOptions(model=os.fspath(each)) if isinstance(each, str | os.PathLike) else each for each in models]
    named = {i: each for i, each in enumerate(given) if isinstance(each, LoadOptions)}
    for_torch = {i: each for i, each in named.items() if model_format(each.model) == "transformers"}
    loaded: dict[int, Backend] = {}
    if for_torch:
        for each in for_torch.values():
            check_trained(each.model)
        with _gc_paused():
            from logprobe.engine.torch.loading import load_together

            loaded = dict(zip(for_torch, load_together(list(for_torch.values())), strict=True))
    return [loaded.get(i) or as_backend(each) for i, each in enumerate(given)]


def load_with_reference(model: object, reference: object) -> tuple[Backend, Backend | None]:
    if reference is None:
        return as_backend(model), None
    backend, other = as_backends([model, reference])
    return backend, other


def device_of_worker(model: str, number: int, asked: str | None) -> str | None:
    """Return the device for one of a machine's workers, which take its GPUs in turn."""
    if model_format(model) != "transformers" or asked not in (None, "cuda"):
        return asked
    import torch

    n_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return f"cuda:{number % n_gpus}" if n_gpus else asked
