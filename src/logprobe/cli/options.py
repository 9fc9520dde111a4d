"""The options that verbs share, so that each has one name and one description."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

DEFAULT_MODEL = "openai-community/gpt2"


def option(panel: str, help: str, *names: str, show_default: bool = False) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=show_default)


Inputs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[INPUT]...", help="Files, globs or folders; - is standard input.", show_default=False),
]
Texts = Annotated[list[str] | None, option("Input", "A text. May be repeated.", "--text", "-t")]
Split = Annotated[
    Literal["line", "paragraph"] | None, option("Input", "Cut a text file into texts. By default it is one.")
]
Encoding = Annotated[str | None, option("Input", "The files' encoding, if the one that is detected is wrong.")]
AsTyped = Annotated[bool, option("Input", "Trim nothing, and refuse nothing that looks like a slip.", "--as-typed")]
Context = Annotated[
    str | None, option("Input", "Text that comes before each text, and is not scored. '' leaves out a table's prompt.")
]
Joiner = Annotated[str | None, option("Input", "What goes between the parts of a text. By default a space, if needed.")]

Columns = Annotated[list[str] | None, option("Tables", "The text column. May be repeated.", "--column", "-c")]
ContextColumns = Annotated[list[str] | None, option("Tables", "A column that comes before the text. May be repeated.")]
ContextTemplate = Annotated[
    str | None, option("Tables", r"A context made of cells, such as 'Q: {query}\nA:', where \n is a line break.")
]
Group = Annotated[list[str] | None, option("Tables", "Rows that agree here are one text. May be repeated.")]
Order = Annotated[
    list[str] | None, option("Tables", "A column of numbers that puts a text's rows in order. May be repeated.")
]
Transcript = Annotated[str | None, option("Tables", "For a TextGrid: a file with the words as they are written.")]
RegionMarker = Annotated[str | None, option("Tables", "What separates regions inside a text, such as '*'.")]
Sheet = Annotated[str | None, option("Tables", "A workbook's sheet, by name or by number from 1.")]
Delimiter = Annotated[str | None, option("Tables", "What separates cells, if the file doesn't show it.")]
Quoting = Annotated[Literal["standard", "none"] | None, option("Tables", "Whether quotes enclose cells, or are text.")]
HeaderRow = Annotated[int | None, option("Tables", "The header's line, from 1; 0 if there is none.")]

ModelName = Annotated[
    str,
    option(
        "Model",
        "A hub name, a folder, a GGUF or n-gram file, or a server's address.",
        "--model",
        "-m",
        show_default=True,
    ),
]
Revision = Annotated[str | None, option("Model", "A branch, tag or commit on the hub.")]
Tokenizer = Annotated[str | None, option("Model", "A hub name or a folder. By default the model's own.")]
ContextLength = Annotated[int | None, option("Model", "Most tokens that it takes. By default as its config says.")]
Device = Annotated[str | None, option("Model", "cpu, cuda, cuda:1, mps… By default the best there is.")]
Dtype = Annotated[str | None, option("Model", "float32 (the default), bfloat16, float16, float64 or auto.")]
TrustRemoteCode = Annotated[bool, option("Model", "Let the model run its repository's code.", "--trust-remote-code")]

BiasName = Annotated[
    str | None, option("Head bias", "norm, dense, output, mean_hidden or frequency. By default the head's first.")
]
BiasScale = Annotated[float, option("Head bias", "1 is the untouched model, and 0 removes the bias.")]
BiasCorpus = Annotated[str | None, option("Head bias", "A corpus to take frequency or mean_hidden from.")]
Unigrams = Annotated[str | None, option("Fair scores", "A corpus to count tokens in, for SLOR and NormLP.")]

Output = Annotated[Path | None, option("Output", "A file to write. Its suffix picks the format.", "--output", "-o")]
Format = Annotated[
    Literal["csv", "tsv", "jsonl", "parquet", "xlsx"] | None,
    option("Output", "The format for standard output. A pipe gets tsv by default.", "--format"),
]
GuardFormulas = Annotated[
    bool | None,
    option(
        "Spreadsheets",
        "In csv and tsv, put ' before all that looks like a formula, or nothing. By default before calls.",
        "--guard-formulas/--no-guard-formulas",
    ),
]
Plot = Annotated[Path | None, option("Output", "Draw a plot to this png, svg or pdf file.")]
Progress = Annotated[
    bool | None, option("Output", "Show progress even without a terminal, or hide it.", "--progress/--no-progress")
]
