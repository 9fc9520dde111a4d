"""Where tasks run: in this process, on a Dask cluster that we start here, or on the user's."""

import logging
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from logprobe.core.errors import LogprobeError, first_line, warn
from logprobe.core.options import whole_number

Item = TypeVar("Item")
Result = TypeVar("Result")

_RETRIES = 2
_MOST_TASKS = 4096  # that the scheduler knows of at once
# Ctrl-C reaches every process of a terminal. The driver answers it, and stops its workers.
_IGNORE_INTERRUPTS = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


@dataclass(frozen=True)
class Cluster:
    client: Any = None  # None for this process

    @property
    def n_workers(self) -> int:
        return 1 if self.client is None else len(self.client.nthreads())

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[tuple[Item, Result]]:
        """Each item with its result, as they finish. They are begun in order."""
        if self.client is None:
            return ((item, function(item)) for item in items)
        return _on_dask(self.client, function, items)

    def everywhere(self, function: Callable[[str], None], argument: str) -> None:
        """For tidying up, so a failure is of no interest."""
        function(argument)
        if self.client is not None and self.client.status == "running":
            with suppress(Exception):
                self.client.run(function, argument, on_error="ignore")


def check_cluster(workers: int | None, scheduler: str | None) -> None:
    if workers is not None:
        whole_number("workers", workers, 1)
    if workers is not None and scheduler is not None:
        raise LogprobeError("workers starts a cluster here, and scheduler uses yours. Give one of them.")


@contextmanager
def cluster_for(workers: int | None, scheduler: str | None) -> Iterator[Cluster]:
    if workers is None and scheduler is None:
        yield Cluster()
        return
    try:
        import distributed
    except ImportError:
        raise LogprobeError("workers and scheduler need Dask. Install it: pip install distributed") from None
    with ExitStack() as stack:
        address = scheduler or stack.enter_context(_local(workers or 1))
        # We say what went wrong, and the client would add tracebacks of its own.
        logger = logging.getLogger("distributed.client")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        try:
            distributed.comm.get_address_host_port(address)
            client = stack.enter_context(distributed.Client(address, set_as_default=False))
        except (OSError, ValueError) as error:
            raise LogprobeError(
                f"Can't reach a Dask scheduler at {address} ({first_line(error)}). "
                "Give the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786."
            ) from error
        if not client.nthreads():
            warn(f"The scheduler at {address} has no workers yet. The run waits for one.")
        yield Cluster(client)


@contextmanager
def _local(workers: int) -> Iterator[str]:
    """Processes that talk TCP on 127.0.0.1. With a host named, Dask doesn't look for this machine's outside address."""
    import dask
    from dask.system import CPU_COUNT
    from distributed import LocalCluster

    threads = os.environ.get("OMP_NUM_THREADS") or max(1, CPU_COUNT // workers)
    # This replaces Dask's own list, whose MALLOC_TRIM_THRESHOLD_ has glibc map fresh pages for every tensor.
    variables = dict.fromkeys(_THREAD_VARIABLES, threads)
    left_by_dask = (*variables, "PYTHONHASHSEED", "__DASK_PARENT_PID", "DASK_PARENT")
    before = {name: os.environ.get(name) for name in left_by_dask}
    try:
        with (
            TemporaryDirectory(prefix="logprobe-", ignore_cleanup_errors=True) as scratch,
            dask.config.set({"distributed.nanny.pre-spawn-environ": variables, "temporary-directory": scratch}),
            ExitStack() as stack,
        ):
            try:
                cluster = LocalCluster(
                    n_workers=workers,
                    threads_per_worker=1,
                    processes=True,
                    host="127.0.0.1",
                    protocol="tcp://",
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # for its health routes, else on 8787
                    memory_limit=0,  # Dask would pause a worker for holding the model
                    silence_logs=logging.CRITICAL,
                    preload=[_IGNORE_INTERRUPTS],
                )
            except (OSError, RuntimeError) as error:
                raise LogprobeError(
                    f"The workers didn't start ({first_line(error)}). In a script, "
                    'call logprobe under `if __name__ == "__main__":`, because each worker imports the script.'
                ) from error
            yield stack.enter_context(cluster).scheduler_address
    finally:  # Dask sets the workers' variables in this process too
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def _on_dask(client: Any, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[tuple[Item, Result]]:
    from distributed import KilledWorker, as_completed

    waiting = enumerate(items)
    running = as_completed(loop=client.loop)
    batch = secrets.token_hex(8)
    submitted: dict[str, Item] = {}

    def submit(count: int) -> None:
        for i, item in islice(waiting, count):
            key = f"logprobe-{batch}-{i}"
            submitted[key] = item
            running.add(client.submit(_Task(function, item), key=key, priority=-i, retries=_RETRIES))

    try:
        submit(_MOST_TASKS)
        for future in running:
            yield submitted.pop(future.key), future.result()
            submit(1)
    except KilledWorker as error:
        raise LogprobeError(
            "One task killed every worker that tried it, most likely for lack of memory. "
            "Give workers more memory, or use fewer."
        ) from error
    except (CancelledError, OSError) as error:
        raise LogprobeError(f"The cluster failed ({first_line(error)}). Check that it is running.") from error
    except ImportError as error:
        raise LogprobeError(
            f"The cluster lacks a package ({first_line(error)}). Install this logprobe on its scheduler and workers."
        ) from error


@dataclass(frozen=True)
class _Task:
    """Dask searches a task's arguments for keys and rebuilds their containers, but leaves a callable alone."""

    function: Callable[[Any], Any]
    item: Any

    def __call__(self) -> Any:
        return self.function(self.item)
