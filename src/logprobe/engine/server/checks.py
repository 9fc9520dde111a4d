"""A server is tried against itself before it is trusted. Some ignore `echo`, and some are off by one position."""

import math
import threading
from dataclasses import replace

import numpy as np

from logprobe.core.errors import LogprobeError
from logprobe.engine.server.client import Refused
from logprobe.engine.server.echo import Echo, EchoRoute
from logprobe.engine.server.llama import LlamaRoute
from logprobe.inputs.tokens.vocabulary import Vocabulary

_TRIAL = "She put the keys on the table and left the"
_OTHER_ENDS = (" of", " house", " zebra")
_NOISE = 0.25  # nats. A server in bfloat16 varies by less from batch to batch.
_USE_ANOTHER = "Use vLLM, SGLang or llama-server, or load the model's files."


def checked_echo(route: EchoRoute) -> EchoRoute:
    """The route as this server needs it: with ids if it takes them, and else with strings."""
    vocabulary = route.vocabulary
    start = list(vocabulary.start_ids)
    ids = _ids(vocabulary, _TRIAL)
    try:
        echo = route.echo(ids, is_trial=True)
    except Refused as error:
        if error.status not in (400, 422, 500):
            raise
        route = replace(route, takes_ids=False)
        echo = route.echo(ids, is_trial=True)
        route = replace(route, adds_start=bool(start) and _has_start(echo, route, ids))
    if len(echo.logprobs) < 3:
        raise LogprobeError(f"{route.client.address} ignores echo, and gives no scores for a prompt. {_USE_ANOTHER}")
    if route.names_ids and not echo.tokens[0].startswith("token_id:"):
        route = replace(route, names_ids=False)
    if _TRIAL[4:] not in echo.text + "".join(echo.tokens):
        raise LogprobeError(f"{route.client.address} has other tokens than ours. Name its model's with tokenizer=.")
    _check_positions(route, start)
    if start and not route.adds_start:
        _check_positions(route, [])
    return route


def check_adapter(route: EchoRoute, base: str) -> None:
    """A server that doesn't know a model's name may answer with its base, and say nothing."""
    ids = [*route.vocabulary.start_ids, *_ids(route.vocabulary, _TRIAL)]
    tuned, plain = (each.echo(ids, is_trial=True).logprobs[: len(ids)] for each in (route, replace(route, model=base)))
    if tuned == plain:
        raise LogprobeError(
            f"{route.client.address} gives {route.model!r} the very scores of {base!r}, so it doesn't apply the "
            "adapter. Update the server, serve the merged model, or load the adapter's files."
        )


def check_llama(route: LlamaRoute) -> None:
    """A token that is forced must get the value that it has among the likeliest when another is."""
    vocabulary = route.vocabulary
    ids = _ids(vocabulary, _TRIAL)
    route.check_vocabulary(ids)
    prompt = [*vocabulary.start_ids, *ids]
    for token, logprob in route.next_token(prompt, vocabulary.anchor_id, k=5).top[-1:]:
        forced = route.predictions([*prompt, token], [len(prompt)], 0, threading.Event())[0]
        if abs(forced.logprob - logprob) <= _NOISE and forced.logprob < math.log(0.5):
            return
    raise LogprobeError(
        f"{route.client.address} gives a token that it is made to write another probability. Update it."
    )


def _ids(vocabulary: Vocabulary, text: str) -> list[int]:
    return list(vocabulary.tokenize([text]).ids.tolist())


def _has_start(echo: Echo, route: EchoRoute, ids: list[int]) -> bool:
    first = route.vocabulary.labels(route.vocabulary.tokenize([_TRIAL]).ids[:1])[0]
    return len(echo.tokens) > len(ids) and echo.tokens[0].strip(" ▁") != first.strip()


def _check_positions(route: EchoRoute, start: list[int]) -> None:
    """What the server says of the token after a prompt must not depend on how it is asked."""
    vocabulary = route.vocabulary
    prompt = start + _ids(vocabulary, _TRIAL)
    place = len(prompt)

    def echo_of(ids: list[int]) -> Echo:
        echo = route.echo(ids, is_trial=True)
        route.check_tokens(ids, echo)
        return echo

    alone = echo_of(prompt)
    longer = [echo_of(start + _ids(vocabulary, _TRIAL + end)) for end in _OTHER_ENDS]
    values = [[route.value(value) for value in echo.logprobs[1 : place + 1]] for echo in longer]
    best = [max(top.values()) for echo in (alone, *longer) if len(echo.tops) > place and (top := echo.tops[place])]
    if len(alone.logprobs) > place and (written := route.value(alone.logprobs[place])) < 0:
        best.append(written)
        again = _with_written(route, prompt, alone)
        best += [route.value(echo_of(again).logprobs[place])] if again else []
    spread = np.ptp(np.nan_to_num(values, nan=-99), axis=0)
    is_steady = spread[:-1].max() <= _NOISE
    minds_token = spread[-1] > 4 * spread[:-1].max()
    agrees = not best or (max(best) - min(best) <= _NOISE and not any(own[-1] > best[0] + _NOISE for own in values))
    if not (is_steady and minds_token and agrees) or alone.logprobs[0]:  # nothing predicts the first token
        raise LogprobeError(
            f"{route.client.address} contradicts itself: its log-probabilities are not those of the tokens that they "
            f"stand beside, and may be off by one position. {_USE_ANOTHER}"
        )


def _with_written(route: EchoRoute, prompt: list[int], echo: Echo) -> list[int] | None:
    """The prompt and the token that the model wrote after it, if that can be told."""
    written = echo.tokens[len(prompt)]
    if route.names_ids:
        return [*prompt, int(written.rpartition(":")[2])]
    ours = _ids(route.vocabulary, _TRIAL)
    *before, token = _ids(route.vocabulary, _TRIAL + written)
    return [*prompt, token] if before == ours and written.isascii() else None
