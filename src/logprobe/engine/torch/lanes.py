"""Run two batches at a time on a CPU, each in a lane with half of torch's threads.

A pass is hundreds of operations, and threads that share one wait for each other after each. Lanes don't.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import TypeVar

import torch
from torch import nn

from logprobe.engine.torch.architecture import is_block_sparse
from logprobe.engine.torch.modules import is_hooked

Item = TypeVar("Item")
Lane = TypeVar("Lane")
Result = TypeVar("Result")
LANES = 2


def suits_lanes(module: nn.Module) -> bool:
    """Return whether lanes can run. Only OpenMP gives each thread its own count, and hooks may expect one pass."""
    threads = torch.get_num_threads()
    # New threads inherit this one's cores, and OMP_PROC_BIND leaves it a single one.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else threads
    return (
        LANES <= threads <= cores
        and "backend: OpenMP" in torch.__config__.parallel_info()
        and all(weight.is_cpu for weight in module.parameters())
        and not any(map(is_hooked, module.modules()))
        and not is_block_sparse(module)  # it must get its longest rows first
    )


def count_evenly_shared(costs: Sequence[int]) -> int:
    """Return how many of the items, from the first, keep all lanes busy nearly to the end."""
    loads = [0] * LANES
    count = 0
    for number, cost in enumerate(costs, 1):
        loads[loads.index(min(loads))] += cost
        if max(loads) - min(loads) <= min(0.1 * max(loads), 0.25 * costs[0]):
            count = number
    return count


def run_in_lanes(
    work: Callable[[Lane, Item], Result], lanes: Sequence[Lane], items: Sequence[Item], stop: Callable[[], None]
) -> Generator[Result, None, None]:
    """Yield each item's result, in order. When the caller leaves, `stop` must cut short the work that is under way."""
    threads = torch.get_num_threads()
    own = threading.local()
    ready = threading.Barrier(len(lanes) + 1)
    free: SimpleQueue[tuple[Lane, int]] = SimpleQueue()
    for i, lane in enumerate(lanes):
        free.put((lane, (threads + i) // len(lanes)))

    def begin() -> None:
        own.lane, count = free.get()
        torch.get_num_threads()  # a thread's first call takes the global count, and would undo the next line
        torch.set_num_threads(count)
        ready.wait()

    pool = ThreadPoolExecutor(len(lanes), "logprobe")
    running = deque[Future[Result]]()
    try:
        for _ in lanes:
            pool.submit(begin)
        ready.wait()
        torch.set_num_threads(threads)  # they have also set the count for threads that are yet to start
        for item in items:
            running.append(pool.submit(lambda item: work(own.lane, item), item))
            if len(running) > 2 * len(lanes):
                yield _wait_for(running.popleft())
        while running:
            yield _wait_for(running.popleft())
    finally:
        ready.abort()
        stop()
        pool.shutdown(cancel_futures=True)


def _wait_for(future: Future[Result]) -> Result:
    """Wait in short turns. Ctrl-C doesn't end an endless wait on Windows, or after polars has set its handler."""
    while not future.done():
        wait([future], timeout=0.1)
    return future.result()
