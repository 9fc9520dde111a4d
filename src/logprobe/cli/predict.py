"""`logprobe predict`."""

from typing import Annotated

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.options import option


def predict(
    inputs: shared.Inputs = None,
    text: shared.Texts = None,
    k: Annotated[int, option("Prediction", "How many tokens to list.", "-k", "--k", show_default=True)] = 10,
    candidates: Annotated[
        list[str] | None, option("Prediction", "Your own words to weigh: is,are. Repeat it for words with commas.")
    ] = None,
    split: shared.Split = None,
    encoding: shared.Encoding = None,
    context: shared.Context = None,
    joiner: shared.Joiner = None,
    column: shared.Columns = None,
    context_column: shared.ContextColumns = None,
    sheet: shared.Sheet = None,
    delimiter: shared.Delimiter = None,
    quoting: shared.Quoting = None,
    header_row: shared.HeaderRow = None,
    model: shared.ModelName = shared.DEFAULT_MODEL,
    revision: shared.Revision = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    window: shared.Window = None,
    temperature: shared.Temperature = 1.0,
    bos: shared.Bos = None,
    word_boundary: shared.WordBoundary = False,
    output: shared.Output = None,
    format: shared.Format = None,
    guard_formulas: shared.GuardFormulas = False,
) -> None:
    """List the likeliest next tokens, or the fillers of a ___, or weigh your own candidates."""
    from logprobe.cli.inputs import sources
    from logprobe.cli.output import Destination

    texts = logprobe.read(
        sources(inputs, text),
        column=column,
        context_column=context_column,
        sheet=sheet,
        split=split,
        encoding=encoding,
        delimiter=delimiter,
        quoting=quoting,
        header_row=header_row,
    )
    destination = Destination(output, format, guard_formulas)
    destination.check(texts._table.paths)
    if candidates and len(candidates) == 1 and candidates[0].strip(", "):
        candidates = [word.strip() for word in candidates[0].split(",")]
    predictions = logprobe.predict(
        logprobe.load(model, device=device, dtype=dtype, revision=revision, trust_remote_code=trust_remote_code),
        texts,
        k=k,
        candidates=candidates,
        context=context,
        joiner=joiner,
        window=window,
        bos=bos,
        temperature=temperature,
        word_boundary=word_boundary,
    )
    destination.deliver(predictions, [("model", model)])
