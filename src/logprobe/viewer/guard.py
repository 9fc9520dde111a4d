"""Who may talk to the viewer, and how much they may send."""

import ipaddress
import os
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import HTTPException, Request


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def may_be_named(model: str) -> bool:
    """A page may name a folder or a model on the hub. An address or a file must have been offered at the start."""
    path = os.path.expanduser(model)
    return os.path.isdir(path) or not (os.path.lexists(path) or ":" in model or model.lower().endswith(".gguf"))


@dataclass(frozen=True)
class Guard:
    """Every request needs the token, because other accounts on a machine can reach its loopback address too.

    A viewer that is not `shared` answers only at this machine's own names, and loads any model.
    """

    token: str
    shared: bool = False

    async def __call__(self, request: Request) -> None:
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        try:
            name = urlsplit(f"//{host}").hostname
            sender = None if origin is None else urlsplit(origin).netloc
        except ValueError:
            raise HTTPException(400, "The Host or Origin header is malformed.") from None
        if not self.shared and not is_loopback(name):
            raise HTTPException(403, "This viewer answers only at localhost. To serve others, start it with --host.")
        if sender not in (None, host):
            raise HTTPException(403, "Requests from other sites are refused. Use the viewer's own page.")
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        given = bearer or request.query_params.get("token", "")
        if not secrets.compare_digest(given.encode(), self.token.encode()):
            raise HTTPException(401, "This viewer needs its token. Open the address that logprobe view printed.")


async def bounded_body(request: Request, limit: int, refusal: str) -> bytes:
    """The JSON that was sent, refused as soon as it outgrows `limit` bytes."""
    media_type = request.headers.get("content-type", "").split(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the header Content-Type: application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, refusal)
    return bytes(body)
