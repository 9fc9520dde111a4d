"""Work for the host while the model runs. A thread that waits for a device, or is inside torch, holds no lock."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Main = TypeVar("Main")
Side = TypeVar("Side")


def meanwhile(main: Callable[[], Main], side: Callable[[], Side]) -> tuple[Main, Side]:
    with ThreadPoolExecutor(1, "logprobe") as pool:
        coming = pool.submit(side)
        return main(), coming.result()


def ahead(items: Iterator[Side]) -> Generator[Side, None, None]:
    """The same items, none of which may be None. Each is made while the caller works on the one before."""
    with ThreadPoolExecutor(1, "logprobe") as pool:
        item = next(items, None)
        while item is not None:
            coming = pool.submit(next, items, None)
            yield item
            item = coming.result()
