"""From an address to a back end that has been checked."""

import os
import re
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit

from logprobe.core.errors import LogprobeError
from logprobe.engine.options import LoadOptions
from logprobe.engine.server.backend import Route, ServerBackend
from logprobe.engine.server.checks import check_adapter, check_llama, checked_echo
from logprobe.engine.server.client import KEY, Client, Refused
from logprobe.engine.server.echo import EchoRoute
from logprobe.engine.server.llama import LlamaRoute
from logprobe.engine.tokenizers import named_vocabulary
from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.io.columns import listed

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_HERE = ("127.0.0.1", "localhost", "::1")
_PLACEHOLDER = 10**7  # a tokenizer that doesn't know its model's length states more


def is_server(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def load_server(stored: LoadOptions) -> ServerBackend:
    base, asked = _address(stored.model)
    root = base.removesuffix("/v1")
    if not urlsplit(base).path:
        base += "/v1"
    client = Client(base)
    cards = _cards(_if_offered(client, f"{base}/models"))
    card = _card(client, cards, asked)
    parent = cards.get(card.get("parent") or "", card)  # the base, if the model is an adapter
    properties = _if_offered(client, f"{root}/props" + (f"?{urlencode({'model': asked})}" if asked else ""))
    served = _name_in_requests(card)
    origins = [properties.get("model_path") or each.get("root") or each["id"] for each in (card, parent)]
    vocabulary = _vocabulary(stored, list(dict.fromkeys(map(str, origins))))
    route: Route
    if "default_generation_settings" in properties:
        n_slots = properties.get("total_slots", 1)
        route = LlamaRoute(client, root, served, vocabulary, n_slots, properties.get("build_info", ""))
        check_llama(route)
        limit = properties["default_generation_settings"].get("n_ctx")
        limit = min(limit, (card.get("meta") or {}).get("n_ctx_train") or limit)
    else:
        route = checked_echo(
            EchoRoute(client, f"{base}/completions", served, vocabulary, card.get("owned_by") == "vllm")
        )
        if parent is not card:
            check_adapter(route, parent["id"])
        limit = card.get("max_model_len") or parent.get("max_model_len")
        limit = limit or getattr(vocabulary.tokenizer, "model_max_length", None)
    usable = limit - 1 if isinstance(limit, int) and limit < _PLACEHOLDER else None  # the server writes one token
    return ServerBackend(
        name=stored.name or f"{card['id']} at {urlsplit(base).netloc}",
        source=stored.model,
        vocabulary=vocabulary,
        n_logits=vocabulary.size,
        context_length=stored.context_length or usable,
        context_source="argument" if stored.context_length else "the server",
        route=route,
        served=served,
    )


def _address(url: str) -> tuple[str, str | None]:
    """Of the API, and any model that is named. An address is recorded, so it may hold no secret."""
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


def _if_offered(client: Client, url: str) -> dict[str, Any]:
    try:
        return client.ask(url, is_trial=True)
    except Refused as error:
        if error.status is None or (error.status in (401, 403) and url.endswith("/models")):
            raise
        return {}


def _cards(models: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {each["id"]: each for each in models.get("data") or () if isinstance(each, dict) and "id" in each}


def _name_in_requests(card: dict[str, Any]) -> str:
    """SGLang lists an adapter by its bare name, but applies only one that follows the first colon of a name."""
    if card.get("parent") and card.get("owned_by") == "sglang":
        return f"{card['parent'].replace(':', '_')}:{card['id']}"
    return str(card["id"])


def _card(client: Client, cards: dict[str, dict[str, Any]], asked: str | None) -> dict[str, Any]:
    """What the server says of the model."""
    for name, card in cards.items():
        if asked in (name, _name_in_requests(card)):
            return card
    if asked and not cards:
        return {"id": asked}
    if len(cards) == 1 and not asked:
        return next(iter(cards.values()))
    offered = f"serves {listed(list(cards))}" if cards else "lists no model"
    raise LogprobeError(f"{client.address} {offered}. Check the address, and name a model at its end: ?model=NAME")


def _vocabulary(stored: LoadOptions, origins: list[str]) -> Vocabulary:
    """`origins` are where the server has its model from, and then any base. A path counts only on this machine."""
    if stored.tokenizer is not None:
        return named_vocabulary(stored)
    problem = f"The server runs {origins[0]!r}. Name its tokenizer with tokenizer=: a hub name, folder or GGUF file."
    for origin in origins:
        is_file_here = urlsplit(stored.model).hostname in _HERE and os.path.exists(origin)
        if is_file_here or (_HUB_NAME.fullmatch(origin) and not origin.endswith(".gguf")):
            try:
                return named_vocabulary(stored.replace(tokenizer=origin, trust_remote_code=False))
            except LogprobeError as error:
                problem = f"Name the served model's tokenizer with tokenizer=. {error}"
    raise LogprobeError(problem)
