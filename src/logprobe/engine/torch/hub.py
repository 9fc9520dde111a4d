"""Fetch a model and its tokenizer from the hub or a folder, and say plainly what went wrong."""

import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer
from torch import nn

from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.files import note_model_files
from logprobe.engine.torch.hub_kernels import dequantising, refusing_kernels
from logprobe.engine.torch.kind import USE_ANOTHER, declared_kind

# Without this, transformers asks a Space, in a background thread, to convert any checkpoint that is in .bin files.
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
_TOKENIZER_FILE = re.compile(r"token|vocab|tekken|\.(model|spm)$")
# While transformers loads, it patches torch and itself, and two threads would each put back the other's patch.
_TURN = threading.RLock()


def load_pretrained_module(
    name: str, dtype: torch.dtype | str, revision: str | None, trust_remote_code: bool
) -> tuple[nn.Module, torch.dtype | None]:
    """The module, and the type that its weights are stored in."""
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    with loading(name, revision, trust_remote_code):
        config = transformers.AutoConfig.from_pretrained(name, **options)
        kind = declared_kind(name, config, config.architectures or [])
        remote = getattr(config, "auto_map", None) or {}
        if kind is None and not {"AutoModelForCausalLM", "AutoModelForMaskedLM"} & set(remote):
            raise LogprobeError(f"{name} is a {config.model_type} model, not a language model. {USE_ANOTHER}")
        masked = kind == "masked" or (kind is None and "AutoModelForCausalLM" not in remote)
        auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
        if kind == "encoder-decoder":
            auto = transformers.AutoModelForSeq2SeqLM
        sees_images = (
            kind != "encoder-decoder"
            and not masked
            and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        )
        if not trust_remote_code:
            options |= dequantising(config)
        load = partial(from_checkpoint, name, options | {"dtype": dtype})
        if sees_images and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            auto = transformers.AutoModelForImageTextToText
        module, missing = load(auto)
        if missing and sees_images:  # the class for the text alone may know its weights by other names
            del module
            module, missing = load(transformers.AutoModelForImageTextToText)
    if missing:
        raise LogprobeError(
            f"{name} has no complete language-model head: {len(missing)} weights, such as {missing[0]}, "
            f"are not in its checkpoint and would be random. {USE_ANOTHER}"
        )
    stored = config.dtype if isinstance(config.dtype, torch.dtype) else None
    return module, stored


def from_checkpoint(name: str, options: dict[str, Any], auto: Any) -> tuple[nn.Module, list[str]]:
    """Also the names of the weights that the checkpoint lacks.

    Without `use_kernels=False`, a model that was moved to a GPU would fetch kernels at its next `train()`.
    """
    module, report = auto.from_pretrained(name, output_loading_info=True, use_kernels=False, **options)
    return module, sorted(report["missing_keys"])


def load_pretrained_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    if Path(name).is_dir() and not has_tokenizer(name):
        raise LogprobeError(
            f"The folder {name} has no tokenizer. Save one there with save_pretrained, or name one with tokenizer=."
        )
    with loading(name, revision):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
        if hasattr(tokenizer, "backend_tokenizer") and (file := _local_file(name, "tokenizer.json", revision)):
            _restore_splitting_rules(tokenizer.backend_tokenizer, file)
    return tokenizer


def has_tokenizer(folder: str) -> bool:
    return any(_TOKENIZER_FILE.search(file) for file in os.listdir(folder))


def commit_of(name: str, revision: str | None) -> str | None:
    """The commit that a hub model was just loaded from. The cache names its snapshots after them."""
    if Path(name).is_dir():
        return None
    file = _local_file(name, "config.json", revision) or _local_file(name, "adapter_config.json", revision)
    return file.parent.name if file else None


def _local_file(name: str, file: str, revision: str | None) -> Path | None:
    if Path(name).is_dir():
        found: object = str(Path(name, file))
    else:
        found = try_to_load_from_cache(name, file, revision=revision)
    return Path(found) if isinstance(found, str) and Path(found).is_file() else None


def _restore_splitting_rules(tokenizer: Tokenizer, file: Path) -> None:
    """Tokenizer classes rebuild the pre-tokenizer, and drop extra steps that the model was trained with."""
    rebuilt = tokenizer.pre_tokenizer
    if rebuilt is None or type(rebuilt).__name__ == "Sequence":
        return
    published = json.loads(file.read_bytes()).get("pre_tokenizer") or {}
    if len(published.get("pretokenizers", ())) > 1:
        tokenizer.pre_tokenizer = Tokenizer.from_file(str(file)).pre_tokenizer


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """One thread at a time, without transformers' own progress bars. Those of downloads stay."""
    logging = transformers.utils.logging
    with _TURN:
        hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        try:
            yield
        finally:
            logging.set_tqdm_hook(hook)


@contextmanager
def loading(name: str, revision: str | None, trust_remote_code: bool = False) -> Iterator[None]:
    """Silence transformers' reports, which we act on ourselves, and turn its errors into ours."""
    note_model_files(name)
    with no_progress_bars(), nullcontext() if trust_remote_code else refusing_kernels():
        logging = transformers.utils.logging
        verbosity = logging.get_verbosity()
        conversion = os.environ.get(_NO_CONVERSION)
        logging.set_verbosity_error()
        os.environ.setdefault(_NO_CONVERSION, "1")
        try:
            yield
        except LogprobeError:
            raise
        except Exception as error:  # damaged files raise every type, in several libraries
            raise LogprobeError(_explain(name, revision, error)) from error
        finally:
            logging.set_verbosity(verbosity)
            if conversion is None:
                os.environ.pop(_NO_CONVERSION, None)


def _explain(name: str, revision: str | None, error: BaseException) -> str:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(link, kinds) for link in chain)

    statuses = {getattr(getattr(link, "response", None), "status_code", None) for link in chain}
    if "kernel from the hub" in str(error):
        return f"{name} needs a kernel from the hub, which is code. If you trust that, pass trust_remote_code=True."
    if "trust_remote_code" in str(error):
        return f"{name} needs code from its own repository. If you trust that code, pass trust_remote_code=True."
    if Path(name).is_file():
        return f"Can't load {name} ({first_line(error)}). A model is a folder, or a whole GGUF, ARPA or KenLM file."
    if Path(name).is_dir():
        if files := [] if Path(name, "config.json").exists() else sorted(Path(name).glob("*.gguf")):
            return f"The folder {name} holds GGUF files. Name one, such as {files[0]}."
        if not any(Path(name, file).is_file() for file in ("config.json", "adapter_config.json")):
            return f"The folder {name} has no config.json. Give the folder that save_pretrained wrote."
        return f"Can't load the model in {name}: {first_line(error)}. Check that all of its files are there and whole."
    if caused_by(hub_errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on its hub page, then run `hf auth login`."
    if caused_by(hub_errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}. Give one of its branches, tags or commits."
    if 429 in statuses:
        return f"The hub has had too many requests (429), and didn't send {name}. Wait a while, or run `hf auth login`."
    if 403 in statuses:
        return (
            f"Access to {name} was refused (403). Check that your token may read it (`hf auth whoami`), and that any "
            "proxy or mirror serves it. Or give a folder that holds the model."
        )
    if failures := sorted(status for status in statuses if status and status >= 500):
        return f"The hub failed to send {name} ({failures[0]}). Try again later, or give a folder that holds the model."
    if caused_by(hub_errors.HFValidationError, hub_errors.RepositoryNotFoundError) or statuses & {401, 404}:
        at = f" at revision {revision!r}" if revision else ""
        return (
            f"No model named {name!r}{at} was found, as a folder or on the hub. Check the spelling "
            "(hub names look like openai-community/gpt2), or run `hf auth login` if it is private."
        )
    if caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled, ConnectionError):
        return (
            f"{name} is not in the local cache, and the hub can't be reached. "
            "Check the network and HF_HUB_OFFLINE, or give a folder that holds the model."
        )
    return f"Can't load {name}: {first_line(error)}. Check that it is a transformers model with its tokenizer."
