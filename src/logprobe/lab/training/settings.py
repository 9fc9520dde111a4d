"""What decides the weights that a run ends with: the presets, and the user's changes to them, checked."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import psutil

from logprobe.core.errors import LogprobeError
from logprobe.core.options import one_of, whole_number

KINDS = ("causal", "masked", "mlp")
TRAINED_TOKENIZERS = ("char", "bpe")
SMALLEST_VOCABULARY = 260  # every byte, and the markers
_FROM_SCRATCH_RATE, _FINE_TUNING_RATE = 3e-3, 1e-4
_HIGHEST_RATE = 1e36  # beyond it the size of a step overflows float32
_MIXING_MATRICES = 8  # an MLP's "heads"
_FEWEST_STEPS = 100
_TOKENS_A_STEP, _MOST_TOKENS_A_STEP = 2**13, 2**24
_RANGES = {
    "width": (1, 65_536),
    "heads": (1, 1_024),
    "layers": (1, 1_024),
    "feed_forward": (1, 262_144),
    "vocab_size": (SMALLEST_VOCABULARY, 1_000_000),
    "context_length": (4, 1_048_576),
    "batch_size": (1, 262_144),
    "steps": (1, 10**9),
    "eval_every": (1, None),
}


@dataclass(frozen=True)
class Preset:
    vocab_size: int
    width: int
    heads: int
    layers: int
    context_length: int
    batch_size: int
    steps: int


PRESETS = {
    "tiny": Preset(2_048, 128, 4, 4, 64, 12, 2_000),
    "small": Preset(8_192, 256, 4, 6, 256, 32, 5_000),
    "base": Preset(30_000, 512, 8, 6, 512, 32, 20_000),
}


@dataclass(frozen=True)
class Settings:
    """A run is continued only under equal settings. None is left to the text, or to the model that is fine-tuned."""

    kind: str | None
    size: str
    from_model: str | None
    tokenizer: str | None
    vocab_size: int | None
    width: int | None
    heads: int | None
    layers: int | None
    feed_forward: int | None
    head_bias: bool
    context_length: int | None
    steps: int | None
    batch_size: int | None
    learning_rate: float
    mask_probability: float | None
    held_out: float
    eval_every: int | None
    eval_tokens: int
    seed: int
    markers: bool | None = None


def settings_from(*, kind: str | None, size: str, from_model: str | None, **given: Any) -> Settings:
    one_of("kind", kind, (None, *KINDS))
    one_of("size", size, PRESETS)
    for name, (low, high) in _RANGES.items():
        if given[name] is not None:
            given[name] = whole_number(name, given[name], low, high)
    for name, most in {"learning_rate": _HIGHEST_RATE, "mask_probability": 1}.items():
        if given[name] is not None:
            given[name] = _positive(name, given[name], most)
    usual_rate = _FINE_TUNING_RATE if from_model else _FROM_SCRATCH_RATE
    given |= {
        "head_bias": bool(given["head_bias"]),
        "learning_rate": given["learning_rate"] or usual_rate,
        "held_out": _positive("held_out", given["held_out"], 1),
        "eval_tokens": whole_number("eval_tokens", given["eval_tokens"], 100),
        "seed": whole_number("seed", given["seed"], 0, 2**32 - 1),
    }
    if from_model is None:
        kind = kind or "causal"
        given |= _shape(kind, PRESETS[size], given)
    else:
        for name in ("tokenizer", "vocab_size", "width", "heads", "layers", "feed_forward", "head_bias"):
            if given[name]:
                raise LogprobeError(f"{from_model} keeps its own shape and tokenizer in fine-tuning. Leave {name} out.")
    return Settings(kind=kind, size=size, from_model=from_model, **given)


def with_preset_sizes(settings: Settings) -> Settings:
    """Return the settings with the size's batch, and a new model's window, unless the user has set them."""
    preset = PRESETS[settings.size]
    window = settings.context_length or (None if settings.from_model else preset.context_length)
    return replace(settings, batch_size=settings.batch_size or preset.batch_size, context_length=window)


def check_sizes(settings: Settings, device: str) -> None:
    """A new model is built in this machine's memory, and on a CPU its gradients and optimiser live there too."""
    batch_size = settings.batch_size or 1
    window = settings.context_length or PRESETS[settings.size].context_length
    if batch_size * window > _MOST_TOKENS_A_STEP:
        raise LogprobeError(
            f"A step of {batch_size:,} windows of {window:,} tokens is over the limit of "
            f"{_MOST_TOKENS_A_STEP:,} tokens. Use a smaller batch_size or context_length."
        )
    if not (settings.width and settings.layers and settings.heads and settings.context_length):
        return
    width = settings.width
    mixing = 4 * width**2
    if settings.kind == "mlp":
        mixing = settings.heads * settings.context_length**2
    in_block = mixing + 2 * width * (settings.feed_forward or 2.625 * width)
    n_weights = settings.layers * in_block
    if settings.kind == "masked":
        n_weights += settings.context_length * width
    bytes_a_weight = 16 if device == "cpu" else 4
    needed = n_weights * bytes_a_weight
    if needed > (memory := psutil.virtual_memory().total):
        raise LogprobeError(
            f"A model of at least {n_weights / 1e9:,.1f} billion weights needs {needed / 1e9:,.0f} GB, and the limit "
            f"is this machine's {memory / 1e9:,.0f} GB. Use a smaller width, layers, feed_forward or context_length."
        )


def usual_batch_size(settings: Settings, tokens_a_window: float) -> int:
    """Return the size's batch, or fewer windows where they are much longer than the size's."""
    preset = PRESETS[settings.size]
    if settings.context_length:
        return preset.batch_size
    affordable = max(preset.batch_size * preset.context_length, _TOKENS_A_STEP) / tokens_a_window
    return max(1, min(preset.batch_size, int(affordable)))


def usual_steps(settings: Settings, kind: str, n_windows: int, batch_size: int) -> int:
    """The preset's steps, or fewer on a text that they would pass over so often that it is learned by heart."""
    passes = 40 if kind == "masked" else 10
    if settings.from_model:
        passes = 3
    return min(PRESETS[settings.size].steps, max(_FEWEST_STEPS, passes * n_windows // batch_size))


def _shape(kind: str, preset: Preset, given: dict[str, Any]) -> dict[str, Any]:
    tokenizer = given["tokenizer"] or "char"
    vocab_size = None
    if tokenizer in TRAINED_TOKENIZERS:
        vocab_size = given["vocab_size"] or preset.vocab_size
    elif given["vocab_size"]:
        raise LogprobeError("An existing tokenizer has its own vocabulary. Leave vocab_size out, or use tokenizer bpe.")
    width = given["width"] or preset.width
    if kind == "mlp":
        heads = given["heads"] or _MIXING_MATRICES
        unit = given["heads"] or 1
        if (given["feed_forward"] or 0) % heads:
            raise LogprobeError(
                f"An MLP's {heads} heads don't divide its feed_forward of {given['feed_forward']}. Change one."
            )
    else:
        heads = given["heads"] or preset.heads
        unit = 2 * heads  # rotary positions turn a head's features in pairs
    if width % unit:
        fault = "don't divide" if width % heads else "would each get an odd share of"
        raise LogprobeError(
            f"{heads} heads {fault} a width of {width}. "
            f"Use a width that is a multiple of {unit}, such as {-(-width // unit) * unit}, or change heads."
        )
    return {
        "tokenizer": tokenizer,
        "vocab_size": vocab_size,
        "width": width,
        "heads": heads,
        "layers": given["layers"] or preset.layers,
    }


def _positive(name: str, value: object, high: float) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < high:
        return float(value)
    raise LogprobeError(f"{name} must be above 0 and below {high:g}, not {value!r}.")
