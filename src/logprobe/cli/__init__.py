"""The command line: parse, call, print. Heavy imports wait until a verb runs, so that `--help` answers at once."""

import os
import signal
import sys
import traceback
import warnings
from functools import partial
from itertools import takewhile
from typing import Annotated, Any

import typer

from logprobe.cli.answers import attribute, replay, seems_reply
from logprobe.cli.audit import audit
from logprobe.cli.bias import bias, generate
from logprobe.cli.calibrate import calibrate
from logprobe.cli.choose import choose, pairs, predict
from logprobe.cli.compare import compare
from logprobe.cli.corpus import FilterCommand, corpus, filter
from logprobe.cli.evaluate import evaluate
from logprobe.cli.messages import say, say_loading, with_flags
from logprobe.cli.models import is_saved
from logprobe.cli.regress import regress
from logprobe.cli.score import score
from logprobe.cli.train import train
from logprobe.cli.view import view
from logprobe.core.errors import LogprobeError, LogprobeWarning, Message
from logprobe.engine.options import DEFAULT_MODEL
from logprobe.io.writing.atomic import new_ledger
from logprobe.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(score)
app.command()(predict)
app.command()(pairs)
app.command()(choose)
app.command()(compare)
app.command()(evaluate)
app.command()(regress)
app.add_typer(calibrate, name="calibrate")
app.command()(bias)
app.command()(generate)
app.command()(attribute)
app.command()(replay)
app.command()(audit)
app.command()(train)
app.command()(corpus)
app.command(cls=FilterCommand)(filter)
app.command()(view)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"logprobe {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Exact, fast probabilities of text under language models."""


def main(args: list[str] | None = None) -> None:
    """Exit with status 0, or 1 for a leak or a broken limit, or 2 for an error, or 130 when interrupted."""
    # As an exception, a request to end unwinds through the code that removes temporary files.
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    command = with_examples(typer.main.get_command(app))
    words = sys.argv[1:] if args is None else args
    _announce_loading(_verb_of(command, words))
    options = {each.name: max(each.opts, key=len) for each in _flags_of(command, words)}
    said: set[str] = set()

    def worded(message: object) -> str:
        return message.worded(partial(with_flags, options=options)) if isinstance(message, Message) else str(message)

    def note(message: Warning | str, *where: Any, **more: Any) -> None:
        if str(message) not in said:  # each model of a comparison may have the same
            said.add(str(message))
            say(f"note: {worded(message)}")

    try:
        with warnings.catch_warnings(), new_ledger():
            warnings.simplefilter("always", LogprobeWarning)
            warnings.showwarning = note
            _refuse_repeats(command, words)
            command(args, prog_name="logprobe")
    except LogprobeError as error:
        say(f"error: {worded(error)}")
        sys.exit(2)
    except MemoryError:
        say("error: The input doesn't fit in memory. Give it in parts, or score it with logprobe corpus.")
        sys.exit(2)
    except Exception:  # Python's own status would be 1, which a gate must be able to tell from this
        traceback.print_exc()
        sys.exit(2)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _refuse_repeats(command: Any, args: list[str]) -> None:
    """Refuse a flag that takes one value and is given twice, of which the parser would keep the last in silence."""
    flags = {name: each for each in _flags_of(command, args) for name in (*each.opts, *each.secondary_opts)}
    seen: dict[str, str] = {}
    words = iter(args)
    for word in takewhile("--".__ne__, words):
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        if (flag := flags.get(name)) is None:
            continue
        if not flag.is_flag and word == name:
            next(words, None)  # its value, which may look like a flag
        if flag.name in seen and not flag.multiple and not (flag.is_flag and seen[flag.name] == name):
            fix = " For several models, run it for each." * (flag.name == "model")
            raise LogprobeError(f"{max(flag.opts, key=len)} takes one value, and is given twice. Give it once.{fix}")
        seen[flag.name] = name


def _announce_loading(verb: Any) -> None:
    """Make the verb say what it will load before it runs, because its imports alone take seconds."""
    run = verb.callback

    def announced(**flags: Any) -> Any:
        say_loading(_to_load(verb.name, flags), flags.get("progress"))
        return run(**flags)

    verb.callback = run and announced


def _to_load(verb: str, flags: dict[str, Any]) -> list[str]:
    """Return the models that a verb's flags name, or the saved runs that it opens in their place."""
    if verb == "train":
        return [flags["from_model"] or "torch"]
    if "model" not in flags or verb in ("view", "filter"):  # these load one only for a page, well after they start
        return []
    named = flags.get("target") or flags["model"] or DEFAULT_MODEL
    if named == DEFAULT_MODEL and verb in ("compare", "regress", "length"):
        folders = [each for each in flags["inputs"] or () if os.path.isdir(os.path.expanduser(each))]
        named = [each for each in folders if is_saved(each)] or named
    if named == DEFAULT_MODEL and verb == "score" and not flags["column"]:
        named = [each for each in (flags["inputs"] or ())[:1] if seems_reply(each)] or named
    models = [named] if isinstance(named, str) else list(named)
    return [*models, flags["reference"]] if flags.get("reference") else models


def _verb_of(command: Any, args: list[str]) -> Any:
    for word in args[:2]:
        command = getattr(command, "commands", {}).get(word, command)
    return command


def _flags_of(command: Any, args: list[str]) -> list[Any]:
    return [each for each in _verb_of(command, args).params if each.param_type_name == "option"]


EXAMPLES = {
    "score": [
        'score -t "The horse raced past the barn fell." --by word',
        "score items.xlsx --column sentence -m openai-community/gpt2 -o scored.xlsx",
    ],
    "predict": ['predict -t "She drank a cup of" -k 5 -m openai-community/gpt2'],
    "pairs": ["pairs pairs.csv --good good --bad bad -m openai-community/gpt2 -o judged.csv"],
    "choose": ["choose questions.csv --context-column question -c A -c B --answer key -m openai-community/gpt2"],
    "compare": ["compare texts.csv -m openai-community/gpt2 -m distilbert/distilgpt2 -o comparison.html"],
    "evaluate": ["evaluate -m 'runs/checkpoint-*' science.jsonl 'blimp/*.jsonl' book.txt -o report.html"],
    "regress": ["regress times.tsv -c word --group item --order zone --times rt --plot fit.png"],
    "calibrate length": ["calibrate length book.txt --split line -m openai-community/gpt2 -o length.json"],
    "calibrate temperature": ["calibrate temperature book.txt -m openai-community/gpt2"],
    "bias": ["bias book.txt -m openai-community/gpt2 -o bias.html"],
    "generate": ['generate -t "Once upon a time" --bias-scale 0.5 -m openai-community/gpt2'],
    "attribute": ["attribute rag.jsonl -m HuggingFaceTB/SmolLM2-135M-Instruct --by sentence"],
    "replay": ["replay rollouts.jsonl -m HuggingFaceTB/SmolLM2-135M-Instruct --plot gap.png"],
    "audit": ["audit openai-community/gpt2"],
    "train": ["train book.txt -o my-model"],
    "corpus": ["corpus data -m distilbert/distilgpt2 -o out"],
    "filter": ["filter out --min-words 20 --max-percentile 90 -o kept"],
    "view": ["view chapter.txt -m openai-community/gpt2"],
}
_COMMON = "Most used"


def with_examples(command: Any) -> Any:
    for verb, lines in EXAMPLES.items():
        own = command
        for word in verb.split():
            own = own.commands[word]
        own.epilog = "\n\n".join(["For example:", *(f"logprobe {line}" for line in lines)])
        typed = {word for line in lines for word in line.split() if word.startswith("-")}
        for flag in (each for each in own.params if typed & set(each.opts)):
            flag.rich_help_panel = _COMMON
        own.params.sort(key=lambda each: each.param_type_name == "option" and each.rich_help_panel != _COMMON)
    return command
