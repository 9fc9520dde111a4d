"""Before the first step: tokenizer, untrained model, tokens and the leak audit. Or the check that a run is the same."""

import copy
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from logprobe.core.errors import LogprobeError
from logprobe.core.wording import plural
from logprobe.engine.loading import load
from logprobe.engine.protocol import Backend, Model, backend_of
from logprobe.engine.torch.loading import load_torch
from logprobe.engine.torch.mlp import MLPConfig
from logprobe.engine.torch.modules import is_out_of_memory
from logprobe.engine.torch.pretrained import load_pretrained_tokenizer
from logprobe.engine.training_runs import BEST_SO_FAR, CHECKPOINT, MANIFEST, METRICS, WEIGHTS, model_folder
from logprobe.inputs.conversations import Conversation
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.tokenizing import check_markers
from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.lab.audit.audit import audit
from logprobe.lab.training import folder as run_folder
from logprobe.lab.training.answers import write_answers
from logprobe.lab.training.architectures import new_module
from logprobe.lab.training.batches import Batches
from logprobe.lab.training.examples import Example, strings_within
from logprobe.lab.training.folder import VERSION, Manifest, Schedule
from logprobe.lab.training.settings import (
    PRESETS,
    TRAINED_TOKENIZERS,
    Settings,
    check_sizes,
    usual_batch_size,
    usual_steps,
    with_preset_sizes,
)
from logprobe.lab.training.split import Split, split_of
from logprobe.lab.training.spool import spool
from logprobe.lab.training.tokenizer import CHAT_TEMPLATE, train_tokenizer
from logprobe.lab.training.tokens import Tokens, in_batches, write_tokens
from logprobe.lab.training.unnamed import unnamed_file

_FEWEST_TRAINING_TOKENS, _FEWEST_HELD_OUT_TOKENS = 100, 10
_AUDITED_LOGITS = 2**26  # an audit of T positions holds about 2T × T × vocabulary of them
_MASK_PROBABILITY = 0.15
_EVALUATIONS, _MOST_STEPS_BETWEEN = 10, 1000
_LONGEST_WINDOW, _LONGEST_FOR_MLP = 2048, 512  # by default, unless a prompt needs more and the model has it


@dataclass(frozen=True)
class Prepared:
    """The tokens, which last as long as this process and are made again for a run that goes on."""

    training: Tokens
    held_out: Tokens
    note: str | None


def prepare(
    folder: Path,
    texts: Iterable[Example],
    validation: Iterable[Example] | None,
    settings: Settings,
    tokenizer: Any,
    from_model: Any,
    device: torch.device,
) -> Prepared:
    """Afterwards the folder holds a manifest and a model, and perhaps a checkpoint."""
    manifest = None
    if (folder / MANIFEST).exists():
        manifest = run_folder.read_manifest(folder)
        run_folder.check_same_run(folder, manifest, settings)
    has_begun = manifest is not None and any((folder / name).exists() for name in (CHECKPOINT, METRICS))
    if manifest is not None and manifest.version >= 3:
        has_begun = has_begun or (folder / WEIGHTS).exists()
    # Whatever can be refused without the text is, before a long read.
    module, tokenizer = (None, None) if has_begun else _given(settings, tokenizer, from_model)
    with run_folder.scratch(folder) as place, ExitStack() as files:
        # The validation text is read first, so that a wrong path is told before a long read.
        held_out = None if validation is None else spool(validation, files.enter_context(unnamed_file(folder)))
        spooled = spool(texts, files.enter_context(unnamed_file(folder)))
        digests = spooled.digest, None if held_out is None else held_out.digest
        if manifest is not None:
            run_folder.check_same_run(folder, manifest, settings, digests)
        split = split_of(spooled, held_out, settings.held_out, VERSION if manifest is None else manifest.version)
        if manifest is not None and has_begun:
            prepared = _restore(folder, split, manifest, settings)
        else:
            sized = with_preset_sizes(settings)
            backend = _untrained(module, tokenizer, split, sized, place / BEST_SO_FAR, device)
            prepared = _checked_tokens(backend, split, settings, folder)
            window = manifest.schedule.context_length if manifest else _window(backend, prepared, settings)
            if module is None and window != sized.context_length:
                sized = replace(sized, context_length=window)
                check_sizes(sized, device.type)
                backend = _untrained(None, backend.vocabulary.tokenizer, split, sized, place / BEST_SO_FAR, device)
            schedule = _schedule(backend, prepared.training, settings, window, split.with_answers)
            if backend.kind == "causal":
                _audit(backend, window)
            if manifest is None:  # the manifest comes first, and marks the folder as ours
                manifest = Manifest(run_folder.as_stored(settings), digests[0], schedule, digests[1])
                run_folder.write_manifest(place / MANIFEST, manifest)
                run_folder.publish(place / MANIFEST, folder)
            if manifest.version >= 3:
                run_folder.publish(place / BEST_SO_FAR, folder)
            else:
                for file in list((place / BEST_SO_FAR).iterdir()):
                    run_folder.publish(file, folder)
        run_folder.remove_old_tokens(folder)
        return prepared


def _restore(folder: Path, split: Split, manifest: Manifest, settings: Settings) -> Prepared:
    if not (folder / CHECKPOINT).exists():
        raise LogprobeError(
            f"The run in {folder} has lost its {CHECKPOINT}, and starting over would replace its model. "
            f"Choose a new folder. To train that model further, add from_model={model_folder(folder)}."
        )
    if manifest.version >= 3 and model_folder(folder) == folder:  # it may have been stopped while it moved its model
        run_folder.finish(folder)
    vocabulary = Vocabulary(load_pretrained_tokenizer(str(model_folder(folder)), None, False))
    return _tokenize(split, settings, vocabulary, manifest.schedule.mask_probability is not None, folder)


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
            tokenizer = load_pretrained_tokenizer(tokenizer, None, False)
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


def _checked_tokens(backend: Backend, split: Split, settings: Settings, folder: Path) -> Prepared:
    if Conversation in split.kinds:
        _check_chat(backend, settings)
    if backend.vocabulary.tokenizer.chat_template:
        _check_markers(backend, split, settings)
    prepared = _tokenize(split, settings, backend.vocabulary, backend.kind == "masked", folder)
    n_training, n_held_out = len(prepared.training.ids), len(prepared.held_out.ids)
    needed = max(_FEWEST_TRAINING_TOKENS, settings.context_length or 0)
    if n_training < needed or n_held_out < _FEWEST_HELD_OUT_TOKENS:
        raise LogprobeError(
            f"There is too little text: {plural(n_training, 'token')} to train on and {n_held_out:,} held out, where "
            f"{needed:,} and {_FEWEST_HELD_OUT_TOKENS} are the least. Give more that is not a copy, or if you meant "
            "a file, check its path."
        )
    if max(prepared.training.ids.max(), prepared.held_out.ids.max()) >= backend.n_logits:
        raise LogprobeError("The tokenizer has more tokens than the model. Use the one that it was trained with.")
    return prepared


def _window(backend: Backend, prepared: Prepared, settings: Settings) -> int:
    """Return the user's window, or else one that holds each prompt with its answers, and for a fine-tune each text."""
    if settings.context_length:
        return settings.context_length
    vocabulary = backend.vocabulary
    frame = max(len(vocabulary.start_ids) + 1, len(vocabulary.prefix) + len(vocabulary.suffix))
    window = PRESETS[settings.size].context_length
    for tokens in (prepared.training, prepared.held_out):
        lengths = np.diff(tokens.bounds) + frame
        window = max(window, int(lengths[tokens.has_prompt].max(initial=0)))
        if settings.from_model:
            window = max(window, min(int(lengths.max()), _LONGEST_WINDOW))
    if settings.from_model:
        return min(window, backend.context_length or window)
    return min(window, _LONGEST_FOR_MLP if settings.kind == "mlp" else _LONGEST_WINDOW)


def _schedule(backend: Backend, training: Tokens, settings: Settings, window: int, answers: list[str]) -> Schedule:
    probability = None
    if backend.kind == "masked":
        probability = settings.mask_probability or _MASK_PROBABILITY
    n_windows = Batches(backend, training, window, probability, settings.seed).n_windows
    if not n_windows:
        raise LogprobeError("No text has two tokens, and the tokenizer has no start token. Give longer texts.")
    batch_size = settings.batch_size or usual_batch_size(settings, min(window, len(training.ids) / n_windows))
    steps = settings.steps or usual_steps(settings, backend.kind, n_windows, batch_size)
    eval_every = settings.eval_every or min(-(-steps // _EVALUATIONS), _MOST_STEPS_BETWEEN)
    return Schedule(steps, eval_every, window, batch_size, probability, answers)


def _check_markers(backend: Backend, split: Split, settings: Settings) -> None:
    texts = (text for each in split.training() if not isinstance(each, Conversation) for text in strings_within(each))
    for batch in in_batches(texts, len):
        check_markers(
            backend.vocabulary, Documents(batch, None, {}), settings.from_model or "this run", settings.markers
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


def _tokenize(split: Split, settings: Settings, vocabulary: Vocabulary, masked: bool, folder: Path) -> Prepared:
    name = settings.from_model or "this run"

    def tokens_of(part: str, examples: Iterable[Example]) -> Tokens:
        if part in split.with_answers:
            return write_answers(examples, vocabulary, name, masked, folder, bool(settings.markers))
        return write_tokens(map(str, examples), vocabulary, folder, bool(settings.markers))

    return Prepared(tokens_of("training", split.training()), tokens_of("held_out", split.held_out()), split.note)


def _audit(backend: Backend, window: int) -> None:
    affordable = int((_AUDITED_LOGITS / (2 * backend.n_logits)) ** 0.5)
    ids = backend.vocabulary.arbitrary_ids(2, min(window, 64, max(8, affordable)))
    verdict = audit(Model(backend), torch.from_numpy(ids).to(backend.device))
    if verdict.checks["leaks"].any():  # an audit that can't tell stops no run
        where = f", first in {verdict.layer}" if verdict.layer else ""
        raise LogprobeError(
            f"The model fails the leak audit{where}: it would learn to copy what it should predict. "
            "Run logprobe audit on it for the likely fix."
        )
