"""`logprobe view`."""

import os
import secrets
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from logprobe.cli import options as shared
from logprobe.cli.gathering import with_groups
from logprobe.cli.options import option
from logprobe.core.errors import check_unicode
from logprobe.core.options import whole_number


@dataclass(frozen=True)
class ViewerFlags:
    model: Annotated[list[str] | None, option("Model", "A model to offer. May be repeated.", "--model", "-m")] = None
    tokenizer: Annotated[str | None, option("Model", "The first model's, if it is a server or has none.")] = None
    device: shared.Device = None
    dtype: shared.Dtype = None
    mask_probability: Annotated[float | None, option("Masking", "Where the slider starts. By default 0.15.")] = None
    mask_probability_range: Annotated[str | None, option("Masking", "The slider's ends. By default 0.01,1.")] = None
    palette: Annotated[Literal["classic", "colorblind"] | None, option("Page", "The colours to start with.")] = None
    gray: Annotated[str | None, option("Page", "The colour of unanalysed tokens. By default 200,200,200.")] = None
    baseline_perplexity: Annotated[
        float | None, option("Page", "Written for unanalysed tokens in the CSV download, and nowhere else.")
    ] = None
    max_characters: Annotated[int | None, option("Server", "The longest text. By default 100,000.")] = None
    max_requests: Annotated[int | None, option("Server", "Requests running or waiting. By default 16.")] = None
    max_models: Annotated[int | None, option("Server", "Models held in memory. By default 2.")] = None


@with_groups
def view(
    *,
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[SAVED]",
            help="Saved scores or an API reply to open, or a text file to start with.",
            show_default=False,
        ),
    ] = None,
    text: Annotated[str | None, option("Input", "A text to start with.", "--text", "-t")] = None,
    config: Annotated[Path | None, option("Input", "A TOML file of settings. Flags win over it.")] = None,
    flags: ViewerFlags,
    host: Annotated[
        str, option("Server", "Any other address serves other machines too.", show_default=True)
    ] = "127.0.0.1",
    port: Annotated[int | None, option("Server", "By default 7350, or a free one if that is taken.")] = None,
    token: Annotated[
        str | None, option("Server", "A token of your own. LOGPROBE_VIEWER_TOKEN keeps it out of the process list.")
    ] = None,
    browser: Annotated[bool, option("Server", "Open the page.", "--browser/--no-browser", show_default=True)] = True,
) -> None:
    """See where a model is surprised, in a browser."""
    from logprobe.viewer.guard import Guard, is_loopback
    from logprobe.viewer.opening import app_for
    from logprobe.viewer.serve import listen, serve
    from logprobe.viewer.settings import read_settings

    given = asdict(flags)
    given["models"] = given.pop("model")
    settings = read_settings(config, given)
    check_unicode([text or ""], what="The text")
    if port is not None:
        whole_number("port", port, 0, 2**16 - 1)
    with listen(host, port) as listener:
        chosen = token or os.environ.get("LOGPROBE_VIEWER_TOKEN")
        is_shared = bool(chosen) or not is_loopback(listener.getsockname()[0])
        guard = Guard(chosen or secrets.token_urlsafe(24), is_shared)
        serve(app_for(source, text, settings, guard), listener, guard.token, browser)
