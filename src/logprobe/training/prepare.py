"""Before the first step: tokenizer, untrained model, tokens and the leak audit. Or the check that a run is the same."""

import copy
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from logprobe.backends.loading import load
from logprobe.backends.model import Model, backend_of
from logprobe.backends.protocol import Backend
from logprobe.backends.torch.hub import fetch_tokenizer
from logprobe.backends.torch.loading import load_torch
from logprobe.backends.torch.mlp import MLPConfig
from logprobe.backends.torch.runner import is_out_of_memory
from logprobe.display.figures import plural
from logprobe.errors import LogprobeError
from logprobe.leaks.audit import audit
from logprobe.text.chat import Conversation
from logprobe.text.passages import Passages
from logprobe.tokens.passages import check_markers
from logprobe.tokens.vocabulary import Vocabulary
from logprobe.training import folder as run_folder
from logprobe.training.answers import write_answers
from logprobe.training.architectures import new_module
from logprobe.training.batches import Batches
from logprobe.training.examples import Example, strings_within
from logprobe.training.folder import CHECKPOINT, CONFIG, MANIFEST, METRICS, TOKENS, VERSION, Manifest, Schedule
from logprobe.training.settings import PRESETS, TRAINED_TOKENIZERS, Settings, usual_steps
from logprobe.training.split import Split, split_of
from logprobe.training.tokenizer import CHAT_TEMPLATE, train_tokenizer
from logprobe.training.tokens import in_batches, open_tokens, write_tokens

_FEWEST_TRAINING_TOKENS, _FEWEST_HELD_OUT_TOKENS = 100, 10
_AUDITED_LOGITS = 2**26  # an audit of T positions holds about 2T × T × vocabulary of them
_MASK_PROBABILITY = 0.15
_EVALUATIONS, _MOST_STEPS_BETWEEN = 10, 1000


def prepare(
    folder: Path,
    texts: Iterable[Example],
    validation: Iterable[Example] | None,
    settings: Settings,
    tokenizer: Any,
    from_model: Any,
    device: torch.device,
) -> None:
    """Afterwards the folder holds a manifest, a model and tokens, and perhaps a checkpoint."""
    manifest = None
    version = VERSION
    if (folder / MANIFEST).exists():
        manifest = run_folder.read_manifest(folder)
        version = manifest.version
        run_folder.check_same_run(folder, manifest, settings)
    with run_folder.scratch(folder) as place:
        read = partial(split_of, texts, validation, settings.held_out, version, place)
        if manifest is not None and ((folder / CHECKPOINT).exists() or (folder / METRICS).exists()):
            _restore(folder, read(), manifest, settings, place)
            return
        # Whatever can be refused without the text is, before a long read.
        module, tokenizer = _given(settings, tokenizer, from_model)
        split = read()
        if manifest is not None:
            run_folder.check_same_run(folder, manifest, settings, split)
        backend = _untrained(module, tokenizer, split, settings, place / "model", device)
        schedule = _schedule(backend, split, settings, place / TOKENS)
        if backend.kind == "causal":
            _audit(backend, schedule.context_length)
        # The manifest comes first and marks the folder as ours. The config comes last and makes it a model.
        if manifest is None:
            manifest = Manifest(asdict(settings), split.texts.digest, schedule, split.validation_digest)
            run_folder.write_manifest(place / MANIFEST, manifest)
            run_folder.publish(place / MANIFEST, folder)
        files = sorted((place / "model").iterdir(), key=lambda file: file.name == CONFIG)
        for path in (place / TOKENS, *files):
            run_folder.publish(path, folder)


def _restore(folder: Path, split: Split, manifest: Manifest, settings: Settings, place: Path) -> None:
    run_folder.check_same_run(folder, manifest, settings, split)
    if not (folder / CHECKPOINT).exists():
        raise LogprobeError(
            f"The run in {folder} has lost its {CHECKPOINT}, and starting over would replace its model. "
            f"Choose a new folder. To train that model further, add from_model={folder}."
        )
    if not (folder / TOKENS).exists():
        vocabulary = Vocabulary(fetch_tokenizer(str(folder), None, False))
        masked = manifest.schedule.mask_probability is not None
        _tokenize(split, settings, vocabulary, masked, place / TOKENS)
        run_folder.publish(place / TOKENS, folder)


def _given(settings: Settings, tokenizer: Any, from_model: Any) -> tuple[Any, Any]:
    """The module and the tokenizer that exist already, either of which may be None."""
    module = None
    kind = settings.kind
    if from_model is not None:
        backend = (
            backend_of(from_model) if isinstance(from_model, Model) else backend_of(load(from_model, device="cpu"))
        )
        backend.require("from_model", "states")
        module = backend.module
        if isinstance(from_model, Model):  # saving writes to a module's config, so the caller's own is copied
            module = copy.deepcopy(module).float()
        if hasattr(module, "merge_and_unload"):  # a peft adapter that can become part of the weights
            module = module.merge_and_unload()
        elif not hasattr(module, "save_pretrained") or hasattr(module, "peft_config"):
            raise LogprobeError(
                f"{backend.name} is not a plain transformers model. Fine-tune one that is, or a folder with a LoRA."
            )
        tokenizer = backend.vocabulary.tokenizer
        kind = "mlp" if isinstance(module.config, MLPConfig) else backend.kind
        if settings.kind not in (None, kind, backend.kind):
            raise LogprobeError(f"{backend.name} is of the kind {kind}, not {settings.kind}. Leave kind out.")
        if (settings.context_length or 0) > (backend.context_length or float("inf")):
            raise LogprobeError(
                f"{backend.name} takes at most {backend.context_length:,} tokens at once. Use a smaller context_length."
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
    module: Any, tokenizer: Any, split: Split, settings: Settings, place: Path, device: torch.device
) -> Backend:
    """Saved and opened again, so that the texts are tokenized just as they will be for the trained model."""
    if tokenizer is None:
        assert settings.tokenizer is not None
        assert settings.vocab_size is not None
        strings = (string for example in split.training() for string in strings_within(example))
        masked = settings.kind == "masked"
        tokenizer = train_tokenizer(settings.tokenizer, strings, split.texts.n_characters, settings.vocab_size, masked)
        if Conversation in split.kinds:
            tokenizer.chat_template = CHAT_TEMPLATE
    torch.manual_seed(settings.seed)
    try:
        if module is None:
            module = new_module(settings, tokenizer)
        run_folder.save_module(module, place)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise LogprobeError("The model doesn't fit in memory. Use a smaller width, layers or feed_forward.") from error
    tokenizer.save_pretrained(place)
    return load_torch(place, device=device)


def _schedule(backend: Backend, split: Split, settings: Settings, place: Path) -> Schedule:
    usual = PRESETS[settings.size].context_length
    window = settings.context_length or min(usual, backend.context_length or usual)
    if Conversation in split.kinds:
        _check_chat(backend, settings)
    if backend.vocabulary.tokenizer.chat_template:
        _check_markers(backend, split, settings)
    n_training, n_held_out = _tokenize(split, settings, backend.vocabulary, backend.kind == "masked", place)
    needed = max(_FEWEST_TRAINING_TOKENS, window)
    if n_training < needed or n_held_out < _FEWEST_HELD_OUT_TOKENS:
        raise LogprobeError(
            f"There is too little text: {plural(n_training, 'token')} to train on and {n_held_out:,} held out, where "
            f"{needed:,} and {_FEWEST_HELD_OUT_TOKENS} are the least. Give more, or if you meant a file, "
            "check its path."
        )
    training = open_tokens(backend.vocabulary, place / "training", "training" in split.with_answers)
    held_out = open_tokens(backend.vocabulary, place / "held_out")
    if max(training.ids.max(), held_out.ids.max()) >= backend.n_logits:
        raise LogprobeError("The tokenizer has more tokens than the model. Use the one that it was trained with.")
    probability = None
    if backend.kind == "masked":
        probability = settings.mask_probability or _MASK_PROBABILITY
    n_windows = Batches(backend, training, window, probability, settings.seed).n_windows
    if not n_windows:
        raise LogprobeError("No text has two tokens, and the tokenizer has no start token. Give longer texts.")
    steps = settings.steps or usual_steps(settings, backend.kind, n_windows)
    eval_every = settings.eval_every or min(-(-steps // _EVALUATIONS), _MOST_STEPS_BETWEEN)
    return Schedule(steps, eval_every, window, probability, split.with_answers)


def _check_markers(backend: Backend, split: Split, settings: Settings) -> None:
    texts = (text for each in split.training() if not isinstance(each, Conversation) for text in strings_within(each))
    for batch in in_batches(texts, len):
        check_markers(
            backend.vocabulary, Passages(batch, None, {}), settings.from_model or "this run", settings.markers
        )


def _check_chat(backend: Backend, settings: Settings) -> None:
    if backend.kind == "masked":
        raise LogprobeError(
            "A masked model writes no answers, so it can't learn conversations. "
            "Train a causal or MLP model, or give the turns as plain texts."
        )
    if not backend.vocabulary.tokenizer.chat_template:
        raise LogprobeError(
            f"The tokenizer of {settings.from_model or 'this run'} has no chat template, which conversations need. "
            "Use a chat model's, or put a chat_template.jinja in its folder. A new char or bpe tokenizer gets one."
        )


def _tokenize(split: Split, settings: Settings, vocabulary: Vocabulary, masked: bool, place: Path) -> list[int]:
    """Write the tokens of the training part and of the held-out part, and say how many each has."""
    place.mkdir()
    name = settings.from_model or "this run"
    counts = []
    for part, examples in {"training": split.training(), "held_out": split.held_out()}.items():
        if part in split.with_answers:
            counts.append(write_answers(examples, vocabulary, name, masked, place / part, bool(settings.markers)))
        else:
            counts.append(write_tokens(map(str, examples), vocabulary, place / part, bool(settings.markers)))
    return counts


def _audit(backend: Backend, window: int) -> None:
    affordable = int((_AUDITED_LOGITS / (2 * backend.n_logits)) ** 0.5)
    ids = backend.vocabulary.arbitrary_ids(2, min(window, 64, max(8, affordable)))
    verdict = audit(Model(backend), torch.from_numpy(ids).to(backend.device))
    if verdict.leaks:
        where = f", first in {verdict.layer}" if verdict.layer else ""
        raise LogprobeError(
            f"The model fails the leak audit{where}: it would learn to copy what it should predict. "
            "Run logprobe audit on it for the likely fix."
        )
