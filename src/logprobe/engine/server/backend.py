"""The back end for a server. Each distinct row of a plan is one request, and several run side by side."""

import os
import re
import threading
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit

import numpy as np

from logprobe.core.arrays import Ints
from logprobe.core.errors import LogprobeError
from logprobe.engine.identity import Identity, digest_of
from logprobe.engine.options import LoadOptions
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Abilities, Backend, ModelOutput, OutputRequest, ProgressCallback
from logprobe.engine.server.client import KEY, Client, Prediction, Refused, Route
from logprobe.engine.server.echo import EchoRoute, check_adapter, check_echo
from logprobe.engine.server.llama import LlamaRoute, check_llama
from logprobe.engine.tokenizers import load_vocabulary
from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.io.columns import listed

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_HERE = ("127.0.0.1", "localhost", "::1")
_PLACEHOLDER = 10**7  # a tokenizer that doesn't know its model's length states more
# vLLM holds the logits of a prompt's tokens in memory that it has not set aside, and dies when that runs out.
_TOKENS_PER_REQUEST = 512  # on average, over the requests that may run side by side
_SGLANG_RESERVE = 7  # it takes only prompts that are shorter than its context less 6 tokens

Request = tuple[tuple[int, ...], tuple[int, ...]]  # a row's tokens, and the places that are read


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ServerBackend(Backend):
    route: Route
    engine: str
    max_top_k: int
    n_parallel: int
    token_budget: int  # for the prompts that are at the server together. A longer prompt goes alone.

    def run(self, plan: Plan, request: OutputRequest, report: ProgressCallback) -> ModelOutput:
        output = request.blank(len(plan.reads.token))
        rows = _requests(plan)
        waiting = deque(rows)
        running: dict[Future[list[Prediction]], Request] = {}
        stop = threading.Event()
        pool = ThreadPoolExecutor(self.n_parallel)
        done = 0
        try:
            while waiting or running:
                while waiting and self._may_run_together([*running.values(), waiting[0]]):
                    ids, places = asked = waiting.popleft()
                    running[pool.submit(self.route.predictions, list(ids), list(places), request.top_k, stop)] = asked
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    for reads in rows[running.pop(future)]:
                        self._record(future.result(), reads, request.top_k, output)
                        done += len(reads)
                report(done, len(plan.reads.token))
        finally:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=True)
        return output

    def _may_run_together(self, requests: list[Request]) -> bool:
        n_tokens = sum(len(ids) for ids, _ in requests)
        return len(requests) == 1 or (len(requests) <= self.n_parallel and n_tokens <= self.token_budget)

    def _record(self, predictions: list[Prediction], reads: Ints, k: int, output: ModelOutput) -> None:
        output["logprob"][reads] = [each.logprob for each in predictions]
        if not k:
            return
        if any(len(each.top) < k for each in predictions):
            raise self.route.faulty(f"has fewer than the {k} likeliest tokens that were asked for")
        top = np.array([each.top[:k] for each in predictions])
        output["top_ids"][reads] = top[:, :, 0]
        output["top_logprobs"][reads] = top[:, :, 1]

    def identity(self, afresh: bool = False) -> Identity:
        """Digest the server's name for the model, since it doesn't show its weights."""
        return Identity(digest_of(self.route.model), self.vocabulary.digest)

    @property
    def abilities(self) -> Abilities:
        most = self.max_top_k
        return Abilities("top" if most else "target", batch_tokens=2**13, max_top_k=most or None, has_floor=True)

    @property
    def device(self) -> str:
        return "a server"

    @property
    def dtype(self) -> str:
        return "as served"

    def settings(self) -> dict[str, Any]:
        return {"engine": self.engine, "served_model": self.route.model, "versions": {}}


def _requests(plan: Plan) -> dict[Request, list[Ints]]:
    """Return the reads of each distinct row. Rows are whole windows."""
    requests: dict[Request, list[Ints]] = {}
    for row, reads in plan.reads_by_row().items():
        places = plan.reads.column[reads] + 1
        ids = plan.pool[plan.starts[row] :][: places[-1] + 1]
        requests.setdefault((tuple(ids.tolist()), tuple(places.tolist())), []).append(reads)
    return dict(sorted(requests.items()))  # those that begin alike follow one another, for the server's cache


def load_server(options: LoadOptions) -> ServerBackend:
    """Find the server's model, tokenizer and route, and try the server against itself."""
    base, asked = _parse_address(options.model)
    root = base.removesuffix("/v1")
    if not urlsplit(base).path:
        base += "/v1"
    client = Client(base)
    cards = _cards(_ask_if_offered(client, f"{base}/models"))
    card = _choose_card(client, cards, asked)
    parent = _base_card(cards, card)
    served = _name_in_requests(card)
    properties = _llama_properties(client, root, card)
    origins = [properties.get("model_path") or each.get("root") or each["id"] for each in (card, parent)]
    vocabulary = _find_vocabulary(options, list(dict.fromkeys(map(str, origins))))
    route: Route
    longest: int | None
    if "default_generation_settings" in properties:
        route = LlamaRoute(client, root, served, vocabulary)
        check_llama(route)
        engine, max_top_k = f"llama-server {properties.get('build_info', '')}".strip(), 100
        n_parallel = min(properties.get("total_slots", 1), client.n_requests)
        budget = properties["default_generation_settings"]["n_ctx"]  # by default its slots share one cache
        longest = min(budget, (card.get("meta") or {}).get("n_ctx_train") or budget) - 1
    else:
        route = check_echo(EchoRoute(client, f"{base}/completions", served, vocabulary, card.get("owned_by") == "vllm"))
        if parent is not card:
            check_adapter(route, parent["id"])
        engine = f"a server's echo of {'token ids' if route.takes_ids else 'strings'}"
        max_top_k, n_parallel = 20 if route.names_ids else 0, client.n_requests
        budget = _TOKENS_PER_REQUEST * n_parallel
        longest = _longest_prompt(client, root, card, parent)
    context_length, context_source = _context_length(longest, options.context_length, vocabulary)
    return ServerBackend(
        name=options.name or f"{card['id']} at {urlsplit(base).netloc}",
        source=options.model,
        vocabulary=vocabulary,
        n_logits=vocabulary.size,
        context_length=context_length,
        context_source=context_source,
        route=route,
        engine=engine,
        max_top_k=max_top_k,
        n_parallel=n_parallel,
        token_budget=budget,
    )


def _longest_prompt(client: Client, root: str, card: dict[str, Any], parent: dict[str, Any]) -> int | None:
    """Return the most tokens to which the server will add one, if it says. An adapter has the length of its base."""
    limit = card.get("max_model_len") or parent.get("max_model_len")
    is_sglang = card.get("owned_by") == "sglang"
    if is_sglang:  # its cache may be smaller than its context
        about = _ask_if_offered(client, f"{root}/server_info") or _ask_if_offered(client, f"{root}/get_server_info")
        if isinstance(refused := about.get("max_req_input_len"), int):
            return refused - 1
    return limit - (_SGLANG_RESERVE if is_sglang else 1) if isinstance(limit, int) else None


def _context_length(longest: int | None, given: int | None, vocabulary: Vocabulary) -> tuple[int | None, str]:
    """Return the longest window and its source. If the server states no limit, leave room for the token it writes."""
    if longest is not None:
        return (given, "argument") if given and given <= longest else (longest, "the server")
    limit = given or getattr(vocabulary.tokenizer, "model_max_length", None)
    usable = limit - 1 if isinstance(limit, int) and limit < _PLACEHOLDER else None
    return usable, "argument" if given else "the server"


def _parse_address(url: str) -> tuple[str, str | None]:
    """Return the API's address, and any model that is named. An address is recorded, so it may hold no secret."""
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host:
        raise LogprobeError("That is no address of a server. Give one such as http://127.0.0.1:8000/v1.")
    query = parse_qs(parts.query, keep_blank_values=True)
    if "@" in parts.netloc or query.keys() - {"model"}:
        raise LogprobeError(f"A server's address may end in ?model=NAME, and hold nothing else. Put a key into {KEY}.")
    if host in ("huggingface.co", "hf.co"):
        name = "/".join(parts.path.split("/")[1:3])
        raise LogprobeError(f"That is a page of the hub, and no server. Give the model's name: {name}")
    path = re.sub(r"(/chat)?/completions?$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}", query.get("model", [None])[-1]


def _ask_if_offered(client: Client, url: str) -> dict[str, Any]:
    try:
        return client.ask(url, is_trial=True)
    except Refused as error:
        if error.status is None or (error.status in (401, 403) and url.endswith("/models")):
            raise
        return {}


def _llama_properties(client: Client, root: str, card: dict[str, Any]) -> dict[str, Any]:
    """Return what llama-server says of a model. Its router loads the model for this, and gives dummies without one."""
    url = f"{root}/props?{urlencode({'model': card['id']})}"
    if card.get("owned_by") != "llamacpp":
        return _ask_if_offered(client, url)
    try:
        return client.ask(url, is_trial=True)
    except Refused as error:  # it lists its models even without a key, and even if it won't load them
        if error.status == 404:  # a proxy may pass on nothing but /v1
            return {}
        if error.status == 400:
            wording = "{address} has not loaded {model!r}. Load it there, or let the router load models on demand."
            raise LogprobeError(wording, kind="no model", address=client.address, model=card["id"]) from error
        raise


def _cards(models: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {each["id"]: each for each in models.get("data") or () if isinstance(each, dict) and "id" in each}


def _base_card(cards: dict[str, dict[str, Any]], card: dict[str, Any]) -> dict[str, Any]:
    """Return the card of an adapter's base, or else the model's own. vLLM's one base may go by any name."""
    if card.get("parent") in cards:
        return cards[card["parent"]]
    if card.get("parent") and card.get("owned_by") == "vllm":
        return next((each for each in cards.values() if not each.get("parent")), card)
    return card


def _name_in_requests(card: dict[str, Any]) -> str:
    """Return the name to ask for. SGLang lists an adapter's bare name, but applies only one that follows a colon."""
    if card.get("parent") and card.get("owned_by") == "sglang":
        return f"{card['parent'].replace(':', '_')}:{card['id']}"
    return str(card["id"])


def _choose_card(client: Client, cards: dict[str, dict[str, Any]], asked: str | None) -> dict[str, Any]:
    """Return what the server says of the model that was asked for, or of its only one."""
    for name, card in cards.items():
        if asked in (name, _name_in_requests(card), *(card.get("aliases") or ())):
            return card
    if asked and not cards:
        return {"id": asked}
    if len(cards) == 1 and not asked:
        return next(iter(cards.values()))
    offered = f"serves {listed(list(cards))}" if cards else "lists no model"
    wording = f"{client.address} {offered}. Check the address, and name a model at its end: ?model=NAME"
    raise LogprobeError(wording, kind="no model")


def _find_vocabulary(options: LoadOptions, origins: list[str]) -> Vocabulary:
    """Load the user's tokenizer, or that of the served model or its base. A path counts only on this machine."""
    if options.tokenizer is not None:
        return load_vocabulary(options.tokenizer, options.trust_remote_code)
    problem = f"The server runs {origins[0]!r}. Name its tokenizer with tokenizer=: a hub name, folder or GGUF file."
    for origin in origins:
        is_file_here = urlsplit(options.model).hostname in _HERE and os.path.exists(origin)
        if is_file_here or (_HUB_NAME.fullmatch(origin) and not origin.endswith(".gguf")):
            try:
                return load_vocabulary(origin)
            except LogprobeError as error:
                problem = f"Name the served model's tokenizer with tokenizer=. {error}"
    raise LogprobeError(problem, kind="no tokenizer", option="tokenizer")
