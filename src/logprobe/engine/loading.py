"""`logprobe.load`, which chooses the back end. Its library is imported only when it is chosen."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from logprobe.core.errors import LogprobeError
from logprobe.core.options import whole_number
from logprobe.engine.gguf.loading import is_gguf, load_gguf
from logprobe.engine.model import Model, backend_of
from logprobe.engine.ngram.backend import is_ngram, load_ngram
from logprobe.engine.options import LoadOptions
from logprobe.engine.protocol import Backend
from logprobe.engine.server.loading import is_server, load_server
from logprobe.engine.stored import Stored
from logprobe.engine.training_runs import check_trained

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
        device: By default CUDA if there is one, else MPS, else the CPU.
        dtype: "float32" (the default, whatever the checkpoint holds), "bfloat16", "float16", "float64", or "auto"
            for the checkpoint's. For a GGUF file, the precision of attention alone.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Allow a model to run the Python code in its repository.
        context_length: The most tokens that the model takes at once. By default what its config says.
        name: What to call the model in results.
    """
    if context_length is not None:
        context_length = whole_number("context_length", context_length, 2)
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise LogprobeError(f"name must be a word or two to call the model by, not {name!r}.")
    if isinstance(model, str | os.PathLike) and (loader := _other_loader(os.fspath(model))):
        options = LoadOptions(
            model=os.fspath(model),
            tokenizer=tokenizer,
            device=device,
            dtype=dtype,
            revision=revision,
            trust_remote_code=trust_remote_code,
            context_length=context_length,
            name=name,
        )
        with _without_collecting():
            return Model(loader(options))
    if isinstance(model, str | os.PathLike):
        check_trained(os.fspath(model))
    with _without_collecting():
        from logprobe.engine.torch.loading import load_torch

        return Model(load_torch(model, tokenizer, device, dtype, revision, trust_remote_code, context_length, name))


def _other_loader(name: str) -> Callable[[LoadOptions], Backend] | None:
    """None for a model of transformers."""
    if is_server(name):
        return load_server
    if is_gguf(name):
        return load_gguf
    return load_ngram if is_ngram(name) else None


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Importing torch and transformers makes a million objects, among which Python would seek garbage many times."""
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
    if isinstance(model, Stored | LoadOptions):
        model = load(**vars(model))
    if isinstance(model, str | os.PathLike):
        model = load(model)
    if not isinstance(model, Model):
        raise LogprobeError(
            f"The first argument is the model, not a {type(model).__name__}. "
            "Pass a name, or what logprobe.load(module, tokenizer=tokenizer) returns."
        )
    return backend_of(model)


def as_backends(models: Sequence[object]) -> Iterable[Backend]:
    """A list if they fit in memory together, and adapters then share their base. Else each is loaded when its turn
    comes, and the caller must have let go of the one before."""
    models = [LoadOptions(**vars(each)) if isinstance(each, Stored) else each for each in models]
    given = [LoadOptions(model=os.fspath(each)) if isinstance(each, str | os.PathLike) else each for each in models]
    for_torch = {
        i: each for i, each in enumerate(given) if isinstance(each, LoadOptions) and not _other_loader(each.model)
    }
    loaded: dict[int, Backend] = {}
    if for_torch:
        from logprobe.engine.torch.together import load_together

        for each in for_torch.values():
            check_trained(each.model)
        if (together := load_together(list(for_torch.values()))) is None:
            return _in_turn(given)
        loaded = dict(zip(for_torch, together, strict=True))
    return [loaded.get(i) or as_backend(each) for i, each in enumerate(given)]


def load_with_reference(model: object, reference: object) -> tuple[Backend, Backend | None]:
    """Both at once. An adapter then shares its base with the reference."""
    if reference is None:
        return as_backend(model), None
    backends = as_backends([model, reference])
    if not isinstance(backends, list):
        raise LogprobeError("The model and the reference don't fit in memory together. Try dtype=bfloat16.")
    return backends[0], backends[1]


def _in_turn(models: list[object]) -> Iterator[Backend]:
    from logprobe.engine.torch.together import give_memory_back

    for each in models:
        give_memory_back()
        yield as_backend(each)


def device_of_worker(model: str, number: int, asked: str | None) -> str | None:
    """Workers on one machine take its GPUs in turn."""
    if _other_loader(model):
        return asked
    from logprobe.engine.torch.loading import n_gpus

    if asked in (None, "cuda") and n_gpus():
        return f"cuda:{number % n_gpus()}"
    return asked
