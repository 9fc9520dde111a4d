"""A server behind the seam: each row of a plan is asked for by itself, and several side by side."""

import math
import threading
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from logprobe.core.errors import LogprobeError
from logprobe.engine.identity import Identity, digest_of
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import SERVER_FLOOR, Abilities, Backend, ModelOutput, OutputRequest, ProgressCallback
from logprobe.engine.server.client import Client


@dataclass(frozen=True)
class Prediction:
    logprob: float  # of the token that came. NaN for the server's floor.
    top: list[tuple[int, float]]  # the likeliest first


class Route(ABC):
    """One way to get a prompt's log-probabilities out of a server."""

    client: Client

    @property
    @abstractmethod
    def description(self) -> str: ...

    @property
    @abstractmethod
    def max_top_k(self) -> int: ...

    @property
    def n_side_by_side(self) -> int:
        return self.client.n_requests

    @abstractmethod
    def predictions(self, ids: list[int], places: list[int], k: int, stop: threading.Event) -> list[Prediction]:
        """For the tokens at those places, each after all before it, with the k likeliest."""

    def value(self, logprob: Any) -> float:
        if not isinstance(logprob, Real) or not float(logprob) <= 1e-3:
            raise self.faulty(f"has {logprob!r:.20} for a log-probability")
        return math.nan if float(logprob) <= SERVER_FLOOR else min(float(logprob), 0.0)

    def faulty(self, problem: str) -> LogprobeError:
        return LogprobeError(f"A reply of {self.client.address} {problem}, so it can't be trusted. Check the server.")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ServerBackend(Backend):
    route: Route
    served: str  # its name for the model

    def run(self, plan: Plan, wanted: OutputRequest, report: ProgressCallback) -> ModelOutput:
        readings = wanted.blank(len(plan.reads.token))
        stop = threading.Event()
        pool = ThreadPoolExecutor(self.route.n_side_by_side)
        done = 0
        try:
            asked = {}
            for (ids, places), rows in _requests(plan).items():
                asked[pool.submit(self.route.predictions, list(ids), list(places), wanted.top_k, stop)] = rows
            for future in as_completed(asked):
                for reads in asked.pop(future):
                    self._record(future.result(), reads, wanted.top_k, readings)
                    done += len(reads)
                report(done, len(plan.reads.token))
        finally:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=True)
        return readings

    def _record(self, predictions: list[Prediction], reads: Any, k: int, readings: ModelOutput) -> None:
        readings["logprob"][reads] = [each.logprob for each in predictions]
        if not k:
            return
        if any(len(each.top) < k for each in predictions):
            raise self.route.faulty(f"has fewer than the {k} likeliest tokens that were asked for")
        top = np.array([each.top[:k] for each in predictions])
        readings["top_ids"][reads] = top[:, :, 0]
        readings["top_logprobs"][reads] = top[:, :, 1]

    def identity(self, afresh: bool = False) -> Identity:
        """A server doesn't show its weights, so its name for them must do."""
        return Identity(digest_of(self.served), self.vocabulary.digest)

    @property
    def abilities(self) -> Abilities:
        most = self.route.max_top_k
        return Abilities("top" if most else "target", batch_tokens=2**13, max_top_k=most or None, has_floor=True)

    @property
    def device(self) -> str:
        return "a server"

    @property
    def dtype(self) -> str:
        return "as served"

    def settings(self) -> dict[str, Any]:
        return {"engine": self.route.description, "served_model": self.served, "versions": {}}


def _requests(plan: Plan) -> dict[tuple[tuple[int, ...], tuple[int, ...]], list[Any]]:
    """The reads of each distinct row, by its tokens and the places that are read. Rows are whole windows."""
    requests: dict[tuple[tuple[int, ...], tuple[int, ...]], list[Any]] = {}
    for row, reads in plan.reads_by_row().items():
        places = plan.reads.column[reads] + 1
        ids = plan.pool[plan.starts[row] :][: places[-1] + 1]
        requests.setdefault((tuple(ids.tolist()), tuple(places.tolist())), []).append(reads)
    return dict(sorted(requests.items()))  # those that begin alike follow one another, for the server's cache
