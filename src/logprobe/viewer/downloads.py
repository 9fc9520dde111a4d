"""A model's files, fetched from the hub on a thread of their own, so that the loaded models go on working."""

import json
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from logprobe.core.errors import LogprobeError, first_line
from logprobe.viewer.options import USUAL_MODELS

Fetch = Callable[[str, str], str | None]  # from a model's and a file's name to its path, if there is such a file

_ABANDONED_SECONDS = 20  # longer than a pause in typing, during which no request is waiting
_TOKENIZER = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "merges.txt", "vocab.txt", "tokenizer.model")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class Download:
    """A running download. It ends quietly if the hub lacks or refuses the model, since loading then explains why."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.outcome: Future[None] = Future()
        self._file = ""
        self._done = 0
        self._total = 0
        self._watched = time.monotonic()
        threading.Thread(target=self._run, daemon=True).start()

    def progress(self) -> dict[str, Any]:
        """Return the event that tells how far it is. A download that nobody asks about is given up."""
        self._watched = time.monotonic()
        task = f"Looking for {self.name} on the hub…"
        if self._total:
            task = f"Downloading {self.name}: {self._done / 1e6:,.1f} of {self._total / 1e6:,.1f} MB of {self._file}"
        return {"event": "progress", "task": task, "done": self._done, "total": self._total}

    def _run(self) -> None:
        try:
            if not constants.HF_HUB_OFFLINE and not _fetch_model(self.name, _cached_file):
                _fetch_model(self.name, self._fetch)
        except Exception as error:  # the hub's client raises those of several libraries
            cause = first_line(error.__cause__ or error)
            message = f"The download of {self.name} failed ({cause}). Check the network, and try again."
            self.outcome.set_exception(LogprobeError(message, kind="download failed"))
        else:
            self.outcome.set_result(None)

    def _fetch(self, name: str, file: str) -> str | None:
        download = self

        class Counter(tqdm):
            def __init__(self, **options: Any) -> None:
                super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]
                download._file = file
                download._done = 0
                download._total = self.total or download._total

            def update(self, n: Any = 1) -> None:
                self.n += n
                download._done = max(download._done, self.n)
                if time.monotonic() - download._watched > _ABANDONED_SECONDS:
                    raise LogprobeError("it was cancelled", kind="download failed")

        try:
            return hf_hub_download(name, file, tqdm_class=Counter)
        except HFValidationError:
            return None
        except OSError as error:
            answers = [getattr(each, "response", None) for each in (error, error.__cause__)]
            if any(answer is not None and answer.status_code in (401, 403, 404) for answer in answers):
                return None
            raise


def is_hub_name(name: str) -> bool:
    """Return whether a model's name is one on the hub, rather than a folder, a file or an address."""
    return ":" not in name and not os.path.exists(os.path.expanduser(name))


def kind_of(name: str) -> str | None:
    """Return a model's kind, if that is known without loading it or asking the hub."""
    if name in USUAL_MODELS:
        return USUAL_MODELS[name]
    path = Path(name).expanduser()
    if ":" in name or os.path.isfile(path):  # a server, a GGUF file or an n-gram model
        return "causal"
    try:
        config = json.loads(Path(_cached_file(name, "config.json") or path / "config.json").read_bytes())
        classes = str(config.get("architectures"))
    except (OSError, ValueError, AttributeError):
        return None
    if config.get("is_encoder_decoder"):
        return "encoder-decoder"
    if "ForMaskedLM" in classes:
        return "masked"
    return "causal" if "ForCausalLM" in classes or "GPT2LMHeadModel" in classes else None


def _cached_file(name: str, file: str) -> str | None:
    try:
        found = try_to_load_from_cache(name, file)
    except HFValidationError:
        return None
    return found if isinstance(found, str) else None


def _fetch_model(name: str, fetch: Fetch) -> bool:
    """Fetch the files that transformers will ask for, the weights last. Return whether all the weights are there."""
    adapter = None
    if not fetch(name, "config.json") and not (adapter := fetch(name, "adapter_config.json")):
        return False
    for file in _TOKENIZER:
        fetch(name, file)
    if adapter is not None:
        base = json.loads(Path(adapter).read_bytes()).get("base_model_name_or_path") or name
        has_base = base == name or not is_hub_name(base) or _fetch_model(base, fetch)
        return any(fetch(name, file) for file in _ADAPTER_WEIGHTS) and has_base
    weights = next(filter(None, (fetch(name, file) for file in _WEIGHTS)), None)
    if weights is not None and weights.endswith(".json"):
        shards = sorted(set(json.loads(Path(weights).read_bytes())["weight_map"].values()))
        return all(fetch(name, shard) for shard in shards)
    return weights is not None
