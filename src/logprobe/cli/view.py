"""`logprobe view`."""

import os
import secrets
from pathlib import Path
from typing import Annotated

import typer

from logprobe.cli.options import option, with_groups
from logprobe.core.errors import check_unicode
from logprobe.core.options import whole_number
from logprobe.viewer.options import ViewerOptions, read_options


@with_groups
def view(
    *,
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[SAVED]",
            help="A saved result, a corpus run or an API reply to open, or a text file to start with.",
            show_default=False,
        ),
    ] = None,
    text: Annotated[str | None, option("Input", "A text to start with.", "--text", "-t")] = None,
    config: Annotated[Path | None, option("Input", "A TOML file of settings. Flags win over it.")] = None,
    model: Annotated[list[str] | None, option("Model", "A model to offer. May be repeated.", "--model", "-m")] = None,
    flags: ViewerOptions,
    context: typer.Context,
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
    from logprobe.viewer.app import Guard, is_loopback
    from logprobe.viewer.serve import app_for, listen, serve

    # A flag wins over the file even if it is given its default.
    sources = {name: context.get_parameter_source(name) for name in ViewerOptions.model_fields}
    given = {name: getattr(flags, name) for name, how in sources.items() if how and how.name != "DEFAULT"}
    options = read_options(config, given | ({"models": model} if model else {}))
    check_unicode([text or ""], what="The text")
    if port is not None:
        whole_number("port", port, 0, 2**16 - 1)
    with listen(host, port) as listener:
        chosen = token or os.environ.get("LOGPROBE_VIEWER_TOKEN")
        is_shared = bool(chosen) or not is_loopback(listener.getsockname()[0])
        guard = Guard(chosen or secrets.token_urlsafe(24), is_shared)
        serve(app_for(source, text, options, guard), listener, guard.token, browser)
