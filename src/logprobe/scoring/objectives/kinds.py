"""The objective for a model's kind, with the options checked against that model."""

import math
from dataclasses import replace
from numbers import Real

from logprobe.core.errors import LogprobeError
from logprobe.core.options import one_of, whole_number
from logprobe.engine.protocol import Backend
from logprobe.scoring.objectives.causal import Causal
from logprobe.scoring.objectives.encoder_decoder import EncoderDecoder
from logprobe.scoring.objectives.masked import Masked
from logprobe.scoring.objectives.objective import Objective
from logprobe.scoring.options import Options

_DEFAULT_WINDOW = 4096  # at most, for a text alone: longer windows cost quadratic time and gain little
_WITHOUT_LIMIT = 2**17  # for a text after a context, under a model that states no limit
_OBJECTIVES: dict[str, type[Objective]] = {"causal": Causal, "masked": Masked, "encoder-decoder": EncoderDecoder}


def sees_ahead(backend: Backend) -> bool:
    return _OBJECTIVES[backend.kind].sees_ahead


def usual_window(backend: Backend, has_context: bool = False) -> int:
    if has_context:
        return backend.context_length or _WITHOUT_LIMIT
    return min(backend.context_length or _DEFAULT_WINDOW, _DEFAULT_WINDOW)


def objective_for(backend: Backend, options: Options, has_context: bool = False) -> Objective:
    """Check the options against the model, and then tune its back end.

    With `has_context` a window may be far longer than any text, so call `for_length` once the texts' is known.
    """
    kind = _OBJECTIVES[backend.kind]
    options, n_added = kind.completed(backend, options)
    if options.select in ("content", "adaptive") and (options.mask_probability is None or options.method == "random"):
        raise LogprobeError(
            f"select={options.select} chooses which tokens a masked model analyses. "
            "Give mask_probability with it, and a method other than random."
        )
    if not (isinstance(options.temperature, Real) and 1e-6 <= options.temperature < math.inf):
        raise LogprobeError(f"temperature must be a finite number, 1e-6 or more, not {options.temperature!r}.")
    was_window_given = options.window is not None
    window, stride = _windows(backend, options, n_added, has_context)
    options = replace(
        options,
        window=window,
        stride=stride,
        align=one_of("align", options.align, ("start", "end")),
        markers=bool(options.markers),
        eos=bool(options.eos),
        temperature=float(options.temperature),
        entropy=bool(options.entropy),
        rank=bool(options.rank),
        top_k=whole_number("top_k", options.top_k, 0, backend.abilities.max_top_k or backend.n_logits),
        word_boundary=_boundary(options.word_boundary),
        select=one_of("select", options.select, ("random", "content", "adaptive")),
        seed=whole_number("seed", options.seed, 0),
    )
    backend = backend.optimized_for(min(window, _DEFAULT_WINDOW) if has_context else window)
    return kind(backend, options, window, stride, backend.abilities.packing, was_window_given)


def for_length(objective: Objective, longest: int) -> Objective:
    """Return the objective with its back end tuned for sequences of up to that many tokens, and an end token."""
    needed = min(objective.window, longest + sum(map(len, objective.added)) + 1)
    if needed <= _DEFAULT_WINDOW:
        return objective
    backend = objective.backend.optimized_for(needed)
    return replace(objective, backend=backend, packing=backend.abilities.packing)


def _boundary(given: object) -> bool | str:
    if isinstance(given, str) and given != "punctuation":
        raise LogprobeError(f"word_boundary must be True, False or 'punctuation', not {given!r}.")
    return given if isinstance(given, str) else bool(given)


def _windows(backend: Backend, options: Options, n_added: int, has_context: bool) -> tuple[int, int]:
    limit = backend.context_length
    why = ""
    if limit:
        why = f" ({backend.name} takes at most {limit:,} tokens at once; longer texts use several windows)"
    window = usual_window(backend, has_context) if options.window is None else options.window
    window = whole_number("window", window, n_added + 1, limit, why)
    widest = window - n_added
    stride = min(window // 2, widest) if options.stride is None else options.stride
    why = f" (a wider step would skip tokens with window {window:,})"
    if stride == window - 1 and not sees_ahead(backend):  # the widest step, however many tokens start a window
        stride = widest
    return window, whole_number("stride", stride, 1, widest, why)
