"""All model work, on one thread, a step at a time, so that clients take turns and any of them can stop."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from logprobe.models.loading import load
from logprobe.models.model import Model
from logprobe.server.analysis import Analysis, Event
from logprobe.server.settings import Settings
from logprobe.server.wish import Wish

T = TypeVar("T")

_ANALYSES_KEPT = 32  # for each model


@dataclass
class _Slot:
    """A place in memory for one model. Only the worker's thread touches `model` and `analyses`."""

    users: int = 0
    model: Model | None = None
    analyses: OrderedDict[tuple[str, float], Analysis] = field(default_factory=OrderedDict)


class Worker:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.slots: OrderedDict[str, _Slot] = OrderedDict()  # the least recently used first
        self._thread = ThreadPoolExecutor(1, "logprobe")

    async def events(self, name: str, wish: Wish) -> AsyncGenerator[Event]:
        if name not in self.slots or self.slots[name].model is None:
            yield {"event": "progress", "task": f"Loading {name}…", "done": 0, "total": 0}
        while not self._has_room_for(name):
            await asyncio.sleep(0.05)
        slot = self.slots.setdefault(name, _Slot())
        self.slots.move_to_end(name)
        slot.users += 1
        try:
            analysis = await self._call(self._analysis, slot, name, wish)
            events = analysis.events(wish, self.settings.mask_probability)
            while (event := await self._call(next, events, None)) is not None:
                yield event
        finally:
            slot.users -= 1

    def _has_room_for(self, name: str) -> bool:
        """Drop an idle model if that is what it takes. One in use is waited for, so the bound always holds."""
        if name in self.slots or len(self.slots) < self.settings.max_models:
            return True
        idle = [other for other, slot in self.slots.items() if not slot.users]
        if idle:
            del self.slots[min(idle, key=lambda other: self.slots[other].model is not None)]  # a failed load first
        return bool(idle)

    def _analysis(self, slot: _Slot, name: str, wish: Wish) -> Analysis:
        if slot.model is None:
            slot.model = load(name, device=self.settings.device, dtype=self.settings.dtype, trust_remote_code=False)
        key = wish.text, wish.temperature
        if key not in slot.analyses:
            slot.analyses[key] = Analysis(slot.model, *key)
        slot.analyses.move_to_end(key)
        if len(slot.analyses) > _ANALYSES_KEPT:
            slot.analyses.popitem(last=False)
        return slot.analyses[key]

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
