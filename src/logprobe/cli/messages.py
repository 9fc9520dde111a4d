"""Errors, notes and what is loading, on standard error and in the command line's spelling."""

import re
import sys
from collections.abc import Mapping

from logprobe.core.wording import printable
from logprobe.io.names import without_secrets

# An option in a sentence is a name with underscores, one that is given a value, or the subject of the message.
_OPTION = re.compile(
    r"(?<![^\s(])(?:(?P<name>[a-z]+(?:_[a-z]+)+|[a-z]+(?==))(?:=(?P<value>\S*?))?(?=[,.;:)]?(?:\s|$))"
    r"|^(?P<subject>[a-z]+)(?= (?:must|is for) ))"
)


def with_flags(message: str, options: Mapping[str, str]) -> str:
    """Spell the library's `top_k` and `bos=False` as `--top-k` and `--no-bos`. Quoted text and paths stay as they are.

    `options` has the flag for each name.
    """

    def flag(found: re.Match[str]) -> str:
        name = found["name"] or found["subject"]
        value = found["value"]
        if name not in options:
            return found[0]
        ending = "" if value in (None, "", "True", "False") else f" {value}"
        if value == "" and found.end() == len(found.string) < len(message):  # a quoted value follows
            ending = " "
        return options[name].replace("--", "--no-" if value == "False" else "--", 1) + ending

    parts = re.split(r"""((?<!\w)(?:'[^']*'|"[^"]*"))""", message)
    return "".join(part if i % 2 else _OPTION.sub(flag, part) for i, part in enumerate(parts))


def say(message: str) -> None:
    if sys.stderr is not None:
        print(printable(message), file=sys.stderr, flush=True)


def say_loading(names: list[str], progress: bool | None) -> None:
    """Name what is about to load wherever a progress bar would show: in a terminal, unless the flag says otherwise."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    if names and (is_terminal if progress is None else progress):
        say(f"Loading {', '.join(dict.fromkeys(map(without_secrets, names)))}...")
