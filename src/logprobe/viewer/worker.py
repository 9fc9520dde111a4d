"""All model work, on one thread, a step at a time, so that clients take turns and any of them can stop."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, TypeVar

from logprobe.engine.loading import load
from logprobe.engine.protocol import Model, backend_of
from logprobe.results.scores import Scores
from logprobe.viewer.analysis import Analysis, Event
from logprobe.viewer.downloads import Download, is_hub_name
from logprobe.viewer.options import GenerateRequest, ScoreRequest, ViewerOptions

T = TypeVar("T")

_ANALYSES_KEPT = 32  # for each model


@dataclass
class _Slot:
    """A place in memory for one model. Only the worker's thread touches `model` and `analyses`."""

    users: int = 0
    model: Model | None = None
    analyses: OrderedDict[tuple[str, float, float, str], Analysis] = field(default_factory=OrderedDict)


class Worker:
    """The models in memory, and the one thread that runs them."""

    def __init__(self, options: ViewerOptions) -> None:
        self.options = options
        self.slots: OrderedDict[str, _Slot] = OrderedDict()  # the least recently used first
        self._downloads: dict[str, Download] = {}
        self._thread = ThreadPoolExecutor(1, "logprobe")

    async def events(self, name: str, form: ScoreRequest | GenerateRequest) -> AsyncGenerator[Event]:
        """Yield a request's events. A second model's turn follows the first's, so that one slot is enough."""
        first: list[Scores] = []

        def write(slot: _Slot, model: Model, form: GenerateRequest) -> Iterator[Event]:
            backend_of(model).require("Continuing", "states")
            from logprobe.analyses.bias.generate import generate  # which needs torch
            from logprobe.analyses.bias.steering import usual_bias

            yield {"event": "progress", "task": "Continuing…", "done": 0, "total": 0}
            options = form.model_dump(exclude={"text", "model"})
            bias = usual_bias(backend_of(model), form.bias_scale)
            written = generate(model, form.text, bias=bias, progress=False, **options)
            yield {"event": "continuation", "text": written.continuations[0]}

        def score(slot: _Slot, model: Model, form: ScoreRequest) -> Iterator[Event]:
            analysis = _analysis(slot, model, (form.text, form.temperature, form.bias_scale, form.context))
            whole = form.model_copy(update={"up_to": 1}) if form.versus else form
            yield from analysis.events(whole, self.options.mask_probability)
            if form.versus:
                first.append(analysis.scores())

        def compare(slot: _Slot, model: Model, form: ScoreRequest) -> Iterator[Event]:
            yield from _analysis(slot, model, (form.text, form.temperature, 1.0, form.context)).against(first[0])

        first_task = write if isinstance(form, GenerateRequest) else score
        turns: list[tuple[str, Any]] = [(name, first_task)]
        if isinstance(form, ScoreRequest) and form.versus:
            turns.append((form.versus, compare))
        for own, task in turns:
            async with aclosing(self._turn(own, task, form)) as events:
                async for event in events:
                    yield event

    async def _turn(
        self, name: str, task: Callable[..., Iterator[Event]], form: ScoreRequest | GenerateRequest
    ) -> AsyncGenerator[Event]:
        """Yield the events of a task on one model, which is downloaded and loaded first if need be."""
        if name not in self.slots or self.slots[name].model is None:
            async for event in self._download(name):
                yield event
            yield {"event": "progress", "task": f"Loading {name}…", "done": 0, "total": 0}
        while not self._has_room_for(name):
            await asyncio.sleep(0.05)
        slot = self.slots.setdefault(name, _Slot())
        self.slots.move_to_end(name)
        slot.users += 1
        try:
            events = task(slot, await self._call(self._loaded, slot, name), form)
            while (event := await self._call(next, events, None)) is not None:
                yield event
        finally:
            slot.users -= 1

    async def _download(self, name: str) -> AsyncGenerator[Event]:
        """Yield a download's progress. Clients that want one model share it, and hold no place in memory meanwhile."""
        if not is_hub_name(name):
            return
        self._downloads = {other: each for other, each in self._downloads.items() if not each.outcome.done()}
        if name not in self._downloads:
            self._downloads[name] = Download(name)
        download = self._downloads[name]
        await asyncio.sleep(0.02)
        while not download.outcome.done():
            yield download.progress()
            await asyncio.sleep(0.2)
        download.outcome.result()

    def _has_room_for(self, name: str) -> bool:
        """Return whether a model has a slot, and drop an idle model to make one. A model in use is never dropped."""
        if name in self.slots or len(self.slots) < self.options.max_models:
            return True
        idle = [other for other, slot in self.slots.items() if not slot.users]
        if idle:
            del self.slots[min(idle, key=lambda other: self.slots[other].model is not None)]  # a failed load first
        return bool(idle)

    def _loaded(self, slot: _Slot, name: str) -> Model:
        if slot.model is None:
            options = self.options
            tokenizer = options.tokenizer if name == options.models[0] else None
            slot.model = load(name, tokenizer=tokenizer, device=options.device, dtype=options.dtype)
        return slot.model

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)


def _analysis(slot: _Slot, model: Model, key: tuple[str, float, float, str]) -> Analysis:
    if key not in slot.analyses:
        slot.analyses[key] = Analysis(backend_of(model), *key)
    slot.analyses.move_to_end(key)
    if len(slot.analyses) > _ANALYSES_KEPT:
        slot.analyses.popitem(last=False)
    return slot.analyses[key]
