"""Lengthen the example to the model's real length, within a budget, and choose where to cut it."""

from dataclasses import replace

import torch
from torch import Tensor

from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.torch.architecture import n_weights
from logprobe.engine.torch.kind import leak_trial_cuts, leak_trial_lengths
from logprobe.lab.audit import roles
from logprobe.lab.audit.changes import draw_rows
from logprobe.lab.audit.example import Example
from logprobe.lab.audit.inputs import Inputs
from logprobe.lab.audit.lengths import axes_like, is_square_mask
from logprobe.lab.audit.outputs import Output
from logprobe.lab.audit.padding import masks_a_source
from logprobe.lab.audit.parts import own_name
from logprobe.lab.audit.probes import Bench
from logprobe.lab.audit.subject import Subject
from logprobe.nn.layers import FutureMasked

_BUDGET = 2**40  # weights × positions, over all passes: about 9,000 tokens of GPT-2
_FEWEST_CUTS = 4
_OTHER_PASSES = 4  # the row as it is, again for the noise, and in two more modes


def long_bench(
    subject: Subject, inputs: Inputs, output: Output, limit: int | None
) -> tuple[tuple[Bench, Tensor] | None, dict[str, str]]:
    """Return a bench for long rows with its output, if the model takes any, and what is left untried."""
    lead = inputs.lead
    if any(isinstance(root, FutureMasked) for root in subject.roots):  # it takes a pass for each position
        return None, {}
    given = len(lead.values)
    tokens = _BUDGET // n_weights(*subject.roots)
    width = max(output.size, lead.tensor.numel()) // (given * lead.length)
    found = None
    reason = "the budget; give an example of that length" if limit else "the model states no length"
    is_alone = len(lead.arguments.tensors) == 1
    choices = [
        (n_rows, length)
        for n_rows in dict.fromkeys([1 if is_alone else given, given])
        for length in leak_trial_lengths(
            limit, tokens // (n_rows * (_FEWEST_CUTS + _OTHER_PASSES)), n_rows * width, lead.tensor.device
        )
        if length > lead.length
    ]
    for n_rows, length in choices:
        example = _lengthened(inputs, n_rows, length, subject.seed)
        n_cuts = max(_FEWEST_CUTS, tokens // (n_rows * length) - _OTHER_PASSES)
        cuts = tuple(sorted(leak_trial_cuts(length)[:n_cuts]))
        axes = output.axes if lead.axes.batch is not None else replace(output.axes, batch=None)
        rows = draw_rows(example.values, n_rows, subject.seed)
        bench = Bench(subject, example, None if output.is_main else output.name, axes, rows, cuts=cuts)
        try:
            found = bench, bench.run(rows.original)
            break
        except LogprobeError as error:
            reason = f"the model failed: {first_line(error.__cause__ or error)}"
    reached = lead.length if found is None else found[0].example.length
    if limit is not None and reached >= limit:
        return found, {}
    return found, {f"more than {reached:,} positions": reason}


def _lengthened(inputs: Inputs, n_rows: int, length: int, seed: int) -> Example:
    """One document in each row, without padding, whose values are drawn from the example's."""
    lead = inputs.lead
    cells = lead.values.flatten(0, 1) if lead.real is None else lead.values[lead.real]
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(len(cells), (n_rows, length), generator=generator, device="cpu")
    tensors = {lead.name: lead.axes.as_given(cells[drawn])}
    places = torch.arange(length, device="cpu")
    for name, tensor in lead.arguments.tensors.items():
        is_of_source = name in inputs.sources or (roles.is_mask(name) and masks_a_source(name, inputs.sources))
        axes = axes_like(lead, tensor)
        if name == lead.name or is_of_source or axes is None or is_square_mask(tensor, lead):
            continue
        along = tensor.movedim(axes.time, -1)
        longer = along[..., places % lead.length]
        if own_name(name) in roles.POSITIONS:
            longer = places.to(tensor).expand_as(longer)
        elif own_name(name) in roles.DOCUMENTS or name.endswith("key_padding_mask"):
            longer = torch.zeros_like(longer)
        elif name.endswith("attention_mask"):
            longer = torch.ones_like(longer)
        tensors[name] = longer.movedim(-1, axes.time)
    return replace(lead.with_tensors(tensors), real=None, documents=None, separator=None)
