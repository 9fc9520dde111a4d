"""Run rows that follow images or recordings. A prompt is run once, and its rows go on from copies of its cache."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from logprobe.core.arrays import Ints, owners
from logprobe.engine.plans.plan import Plan
from logprobe.engine.torch.batches import Batch
from logprobe.engine.torch.modules import forward_arguments, is_hooked
from logprobe.engine.torch.network import ModuleBackend, Network, Pass, for_rows
from logprobe.engine.torch.products import Products
from logprobe.inputs.tokens.encoding import MediaPrompt
from logprobe.inputs.tokens.processors import Inputs, Processor, SourceProcessor

_PROMPTS_KEPT = 2  # from one run to the next, for the viewer's keystrokes and the steps of a search for words
_ENCODERS = ("get_image_features", "get_audio_features")
_OFFSET = "rope_deltas"  # where Qwen's models remember how far an image has moved the positions after it


def network_for(backend: ModuleBackend, products: Products) -> Network:
    return (Network if backend.processor is None else MediaNetwork)(backend, products)


def whole_row(backend: ModuleBackend, prompt: MediaPrompt, inputs: Inputs, row: Ints) -> tuple[Ints, Inputs]:
    """Return the ids and other inputs of a prompt and its row together, as the model's own forward pass takes them."""
    processor = backend.processor
    assert processor is not None
    ids = np.concatenate([_prompt_ids(processor, prompt, inputs), row[1:]])
    others = {name: value for name, value in inputs.items() if name != "input_ids"}
    for name in others.keys() & processor.following.keys():
        entry = processor.following[name].to(others[name])
        others[name] = torch.cat([others[name], entry.repeat_interleave(len(row) - 1, 1)], 1)
    return ids[None], others


def _prompt_ids(processor: Processor, prompt: MediaPrompt, inputs: Inputs) -> Ints:
    if isinstance(processor, SourceProcessor):
        return np.array(processor.start(prompt.media[0].language))
    return inputs["input_ids"][0].cpu().numpy() if prompt.media else np.array(prompt.ids)


@dataclass(frozen=True)
class _RunPrompt:
    """All that a prompt leaves for its rows."""

    features: Tensor  # at its last position, [1, width]
    cache: Any
    source: Inputs  # an encoder's output
    offsets: list[Any]
    language: str | None


class MediaNetwork(Network):
    """A network for plans whose sources are prompts. Each batch has one."""

    def __init__(self, backend: ModuleBackend, products: Products) -> None:
        super().__init__(backend, products)
        assert backend.processor is not None
        self._backend = backend
        self._processor = backend.processor
        # What a hook does may change from one run to the next, unseen.
        self._kept = [] if any(map(is_hooked, backend.module.modules())) else backend.kept_prompts
        self._latest: tuple[MediaPrompt, Inputs] | None = None
        self._encodings: dict[Any, Any] = {}  # of the latest prompt's media
        self._with_offsets = [vars(layer) for layer in self.module.modules() if _OFFSET in vars(layer)]
        self._keyword = "cache" if "cache" in forward_arguments(self.module) else "past_key_values"
        for layer in self.module.modules() if self.shortcuts.encoded_once else ():
            for name in filter(partial(hasattr, layer), _ENCODERS):
                vars(layer)[name] = partial(self._once, (id(layer), name), getattr(layer, name))

    def passes(self, plan: Plan, batch: Batch, stage: int) -> Iterator[Pass]:
        assert plan.sources is not None and batch.sources is not None  # noqa: PT018
        prompt = plan.sources.prompts[batch.sources[0]]
        ids, lengths = plan.ids(batch.rows), plan.lengths[batch.rows]
        row, column = owners(batch.n_reads), plan.reads.column[batch.reads]
        if self.shortcuts.cached_prompts:
            yield Pass(batch.reads, *self._continue(self._run_prompt(prompt), ids, row, column), int(lengths.sum()))
            return
        for number, length in enumerate(lengths.tolist()):
            whole, inputs = whole_row(self._backend, prompt, self._inputs(prompt), ids[number, :length])
            own = column[row == number] + whole.shape[1] - length
            yield Pass(batch.reads[row == number], *self._run(whole, np.zeros_like(own), own, inputs), length)

    def close(self) -> None:
        self._latest, self._kept = None, []
        self._encodings.clear()
        super().close()

    def _continue(self, prompt: _RunPrompt, ids: Ints, row: Ints, column: Ints) -> tuple[Ints, Tensor]:
        """Run rows after their prompt, and return what `_run` does. Their first column is the prompt's own."""
        position = np.zeros_like(column)
        if not (later := column > 0).any():
            return position, prompt.features
        cache = copy.deepcopy(prompt.cache)
        cache.reorder_cache(torch.zeros(len(ids), dtype=torch.int64, device=self.device))
        for own, offset in zip(self._with_offsets, prompt.offsets, strict=True):
            own[_OFFSET] = offset
        inputs = {"attention_mask": None, **for_rows(prompt.source, len(ids)), self._keyword: cache, "use_cache": True}
        found, features = self._run(ids[:, 1:].copy(), row[later], column[later] - 1, inputs)
        position[later] = found + 1
        return position, torch.cat([prompt.features, features])

    def _run_prompt(self, prompt: MediaPrompt) -> _RunPrompt:
        """Run a prompt, unless it is kept. It is kept under the language that it came with, and the one it was told."""
        kept = self._kept
        media = tuple((each.digest, each.language) for each in prompt.media)
        key = (media, prompt.text, prompt.ids, self.shortcuts, self.dtype, self.device, self._processor.digest)
        found = next((each for keys, each in kept if key in keys), None)
        if found is None:
            del kept[: 1 - _PROMPTS_KEPT]
            found = self._run_anew(prompt)
            told = tuple((each.digest, each.language) for each in prompt.media)
            kept.append(([key, (told, *key[1:])], found))
        elif found.language is not None:
            prompt.media[0].language = found.language
        return found

    def _run_anew(self, prompt: MediaPrompt) -> _RunPrompt:
        inputs = self._inputs(prompt)
        ids, others = whole_row(self._backend, prompt, inputs, np.zeros(1, np.int64))
        has_encoder = isinstance(self._processor, SourceProcessor)
        cache: Any = DynamicCache(config=self.module.config)
        if has_encoder:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        for own in self._with_offsets:
            own[_OFFSET] = None
        last = np.array([ids.shape[1] - 1])
        _, features = self._run(ids, np.zeros_like(last), last, others | {self._keyword: cache, "use_cache": True})
        offsets = [own[_OFFSET] for own in self._with_offsets]
        language = prompt.media[0].language if has_encoder else None
        return _RunPrompt(features, cache, inputs if has_encoder else {}, offsets, language)

    def _inputs(self, prompt: MediaPrompt) -> Inputs:
        """Return the processor's output, or what an encoder makes of it. Detect the language if it is not known."""
        if self._latest is not None and self._latest[0] == prompt:
            return self._latest[1]
        if self._latest is None or self._latest[0].media != prompt.media:
            self._encodings.clear()
        self._latest = None
        inputs = self._backend.media_inputs(prompt)
        if isinstance(self._processor, SourceProcessor) and self.shortcuts.encoded_once:
            model: Any = self.module
            with self._attention(0):
                encoded = {"encoder_outputs": model.get_encoder()(**inputs)}
            inputs = encoded | {name: inputs[name] for name in inputs.keys() & {"attention_mask"}}
        if (languages := self._processor.languages) and prompt.media[0].language is None:
            start, first = _prompt_ids(self._processor, prompt, inputs)[None, :1], np.zeros(1, np.int64)
            logits = self.logits(self._run(start, first, first, dict(inputs))[1])
            likeliest = logits.block(self._to_device(np.array(list(languages.values())))).argmax()
            prompt.media[0].language = list(languages)[int(likeliest)]
        self._latest = prompt, inputs
        return inputs

    def _once(self, key: Any, encode: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if key not in self._encodings:
            self._encodings[key] = encode(*args, **kwargs)
        return self._encodings[key]
