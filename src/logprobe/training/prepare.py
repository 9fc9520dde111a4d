"""Before the first step: tokenizer, untrained model, tokens and the leak audit. Or the check that a run is the same."""

import copy
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from logprobe.backends.model import Model, backend_of
from logprobe.backends.protocol import Backend
from logprobe.backends.torch.hub import fetch_tokenizer
from logprobe.backends.torch.loading import load_torch
from logprobe.backends.torch.mlp import MLPConfig
from logprobe.backends.torch.runner import is_out_of_memory
from logprobe.display.figures import plural
from logprobe.errors import LogprobeError
from logprobe.leaks.audit import audit
from logprobe.tokens.vocabulary import Vocabulary
from logprobe.training import folder as run_folder
from logprobe.training.architectures import new_module
from logprobe.training.batches import Batches
from logprobe.training.folder import CHECKPOINT, CONFIG, MANIFEST, METRICS, TOKENS, Manifest, Schedule
from logprobe.training.settings import PRESETS, TRAINED_TOKENIZERS, Settings, usual_steps
from logprobe.training.spool import Spool, spool
from logprobe.training.tokenizer import train_tokenizer
from logprobe.training.tokens import open_tokens, write_tokens

_FEWEST_TRAINING_TOKENS, _FEWEST_HELD_OUT_TOKENS = 100, 10
_AUDITED_LOGITS = 2**26  # an audit of T positions holds about 2T × T × vocabulary of them
_MASK_PROBABILITY = 0.15
_EVALUATIONS, _MOST_STEPS_BETWEEN = 10, 1000


def prepare(
    folder: Path, texts: Iterable[str], settings: Settings, tokenizer: Any, from_model: Any, device: torch.device
) -> None:
    """Afterwards the folder holds a manifest, a model and tokens, and perhaps a checkpoint."""
    manifest = run_folder.read_manifest(folder) if (folder / MANIFEST).exists() else None
    if manifest is not None:
        run_folder.check_same_run(folder, manifest, settings)
    with run_folder.scratch(folder) as place:
        if manifest is not None and ((folder / CHECKPOINT).exists() or (folder / METRICS).exists()):
            _restore(folder, spool(texts, place / "texts"), manifest, settings, place)
            return
        # Whatever can be refused without the text is, before a long read.
        module, tokenizer = _given(settings, tokenizer, from_model)
        text = spool(texts, place / "texts")
        if manifest is not None:
            run_folder.check_same_run(folder, manifest, settings, text.digest)
        model = _untrained(module, tokenizer, text, settings, place / "model", device)
        plan = _plan(model, text, settings, place / TOKENS)
        if model.kind == "causal":
            _audit(model, plan.context_length)
        run_folder.write_manifest(place / MANIFEST, Manifest(asdict(settings), text.digest, plan))
        # The manifest comes first and marks the folder as ours. The config comes last and makes it a model.
        files = sorted((place / "model").iterdir(), key=lambda file: file.name == CONFIG)
        for path in (place / MANIFEST, place / TOKENS, *files):
            run_folder.publish(path, folder)


def _restore(folder: Path, text: Spool, manifest: Manifest, settings: Settings, place: Path) -> None:
    run_folder.check_same_run(folder, manifest, settings, text.digest)
    if not (folder / CHECKPOINT).exists():
        raise LogprobeError(
            f"The run in {folder} has lost its {CHECKPOINT}, and starting over would replace its model. "
            f"Choose a new folder. To train that model further, add --from {folder}."
        )
    if not (folder / TOKENS).exists():
        _tokenize(text, settings, Vocabulary(fetch_tokenizer(str(folder), None, False)), place / TOKENS)
        run_folder.publish(place / TOKENS, folder)


def _given(settings: Settings, tokenizer: Any, from_model: Any) -> tuple[Any, Any]:
    """The module and the tokenizer that exist already, either of which may be None."""
    module, kind = None, settings.kind
    if from_model is not None:
        model = backend_of(from_model) if isinstance(from_model, Model) else load_torch(from_model, device="cpu")
        if not hasattr(model.module, "save_pretrained") or hasattr(model.module, "peft_config"):
            raise LogprobeError(f"{model.name} is not a plain transformers model. Fine-tune one that is.")
        # Saving writes to a module's config, so the caller's own is copied.
        module = copy.deepcopy(model.module).float() if isinstance(from_model, Model) else model.module
        tokenizer, kind = model.vocabulary.tokenizer, "mlp" if isinstance(module.config, MLPConfig) else model.kind
        if settings.kind not in (None, kind, model.kind):
            raise LogprobeError(f"{model.name} is of the kind {kind}, not {settings.kind}. Leave kind out.")
        if (settings.context_length or 0) > (model.context_length or float("inf")):
            raise LogprobeError(
                f"{model.name} takes at most {model.context_length:,} tokens at once. Use a smaller context_length."
            )
    elif settings.tokenizer in TRAINED_TOKENIZERS:
        tokenizer = None
    elif isinstance(tokenizer, str):
        try:
            tokenizer = fetch_tokenizer(tokenizer, None, False)
        except LogprobeError as error:
            raise LogprobeError(f"tokenizer is char, bpe, or an existing one's name or folder. {error}") from error
    if tokenizer is not None and Vocabulary(tokenizer).mask_id is None and kind == "masked":
        raise LogprobeError("A masked model needs a mask token, and this tokenizer has none. Use char, bpe or BERT's.")
    if settings.mask_probability is not None and kind != "masked":
        raise LogprobeError(f"mask_probability is for the kind masked, not {kind}. Leave it out.")
    return module, tokenizer


def _untrained(
    module: Any, tokenizer: Any, text: Spool, settings: Settings, place: Path, device: torch.device
) -> Backend:
    """Saved and opened again, so that the texts are tokenized just as they will be for the trained model."""
    if tokenizer is None:
        assert settings.tokenizer is not None
        assert settings.vocab_size is not None
        training = (string for held_out, string in text.split(settings.held_out) if not held_out)
        masked = settings.kind == "masked"
        tokenizer = train_tokenizer(settings.tokenizer, training, text.n_characters, settings.vocab_size, masked)
    torch.manual_seed(settings.seed)
    try:
        run_folder.save_module(new_module(settings, tokenizer) if module is None else module, place)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise LogprobeError("The model doesn't fit in memory. Use a smaller width, layers or feed_forward.") from error
    tokenizer.save_pretrained(place)
    return load_torch(place, device=device)


def _plan(model: Backend, text: Spool, settings: Settings, place: Path) -> Schedule:
    usual = PRESETS[settings.size].context_length
    window = settings.context_length or min(usual, model.context_length or usual)
    n_training, n_held_out = _tokenize(text, settings, model.vocabulary, place)
    if n_training < (needed := max(_FEWEST_TRAINING_TOKENS, window)) or n_held_out < _FEWEST_HELD_OUT_TOKENS:
        raise LogprobeError(
            f"There is too little text: {plural(n_training, 'token')} to train on and {n_held_out:,} held out, where "
            f"{needed:,} and {_FEWEST_HELD_OUT_TOKENS} are the least. Give more, or if you meant a file, "
            "check its path."
        )
    tokens = open_tokens(model.vocabulary, place / "training")
    if max(tokens.ids.max(), open_tokens(model.vocabulary, place / "held_out").ids.max()) >= model.n_logits:
        raise LogprobeError("The tokenizer has more tokens than the model. Use the one that it was trained with.")
    probability = (settings.mask_probability or _MASK_PROBABILITY) if model.kind == "masked" else None
    n_windows = Batches(model, tokens, window, probability, settings.seed).n_windows
    if not n_windows:
        raise LogprobeError("No text has two tokens, and the tokenizer has no start token. Give longer texts.")
    steps = settings.steps or usual_steps(settings, model.kind, n_windows)
    return Schedule(
        steps, settings.eval_every or min(-(-steps // _EVALUATIONS), _MOST_STEPS_BETWEEN), window, probability
    )


def _tokenize(text: Spool, settings: Settings, vocabulary: Vocabulary, place: Path) -> tuple[int, int]:
    def part(name: str, wanted: bool) -> int:
        strings = (string for held_out, string in text.split(settings.held_out) if held_out == wanted)
        return write_tokens(strings, vocabulary, place / name)

    place.mkdir()
    return part("training", False), part("held_out", True)


def _audit(model: Backend, window: int) -> None:
    length = min(window, 64, max(8, int((_AUDITED_LOGITS / (2 * model.n_logits)) ** 0.5)))
    verdict = audit(Model(model), torch.from_numpy(model.vocabulary.arbitrary_ids(2, length)).to(model.device))
    if verdict.leaks:
        where = f", first in {verdict.layer}" if verdict.layer else ""
        raise LogprobeError(
            f"The model fails the leak audit{where}: it would learn to copy what it should predict. "
            "Run logprobe audit on it for the likely fix."
        )
