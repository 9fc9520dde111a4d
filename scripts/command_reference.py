"""Print docs/commands.md, from the same declarations as `--help`. `make docs` writes it."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import typer

from logprobe.cli import app

INTRODUCTION = """# Command reference

This page is generated from `--help` by `make docs`.

| rule | for every verb |
|---|---|
| Names | A flag has its Python argument's name: `top_k=5` is `--top-k 5`. |
| Input | `-` is standard input, which is also read if there is no INPUT and no `-t`. |
| Output | Data goes to `-o` or standard output. Progress and notes go to standard error. |
| Progress | A terminal is told at once what is loading, and gets a bar for long work. `--no-progress` hides both. |
| Formats | A terminal gets a picture and a summary, and a pipe gets tsv. See [Output](output.md#formats). |
| Exit status | 0 for success, even if the pipe's reader has left; 1 for a leak; 2 for bad input; 130 after Ctrl-C. |
"""


def verbs(command: Any = None, path: str = "logprobe") -> Iterator[tuple[str, Any]]:
    command = command or typer.main.get_command(app)
    if not hasattr(command, "commands"):
        yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from verbs(child, f"{path} {name}")


def value_of(parameter: Any) -> str:
    """What follows a flag, such as `<int>` or `<line|paragraph>`. That it may be repeated is in its description."""
    return "" if parameter.is_flag else re.sub(r"list\[(.*)\]", r"\1", parameter.display_type(None))


def row(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name = f"`{parameter.metavar}`"
    else:
        flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
        name = "`" + f"{flags} {value_of(parameter)}".strip().replace("|", "\\|") + "`"
    notes = [parameter.help]
    notes += [f"By default {parameter.default}."] if parameter.show_default and parameter.default is not None else []
    notes += ["Required."] if parameter.required else []
    return f"| {name} | {' '.join(notes).replace('___', '`___`')} |"


def section(path: str, command: Any) -> Iterator[str]:
    def panel(parameter: Any) -> str:
        return parameter.rich_help_panel or "Input"

    yield f"\n## {path}\n\n{command.help.replace('___', '`___`')}\n\n| option | meaning |\n|---|---|"
    panels = [panel(each) for each in command.params]
    for title, own in groupby(sorted(command.params, key=lambda each: panels.index(panel(each))), panel):
        yield f"| **{title}** | |"
        yield from map(row, own)


def reference() -> str:
    links = (f"[{path.removeprefix('logprobe ')}](#{path.replace(' ', '-')})" for path, _ in verbs())
    return "\n".join([INTRODUCTION, " · ".join(links), *(line for verb in verbs() for line in section(*verb))]) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
