"""One text at mask probabilities 0.2 and 0.8, from one computation.

python examples/mask_probability.py [MODEL]
"""

import math
import sys

from rich.console import Console
from rich.text import Text

import logprobe as lp

TEXT = "The ferry left the harbor at dawn, and the gulls followed it past the lighthouse and out to the open sea."

model = sys.argv[1] if len(sys.argv) > 1 else "google-bert/bert-base-cased"
tokens = lp.score(model, TEXT, mask_probability=0.8, seed=0).tokens
console = Console(highlight=False)

for probability in (0.2, 0.8):
    # A lower probability analyses the first tokens of the same order, so nothing needs scoring again.
    analysed = tokens[tokens.selection_order < math.ceil(round(probability * len(tokens), 9))]
    line = Text(TEXT, "grey50")
    for token in analysed.itertuples():
        colour = "green3" if token.surprisal_bits < 4 else "yellow3" if token.surprisal_bits < 10 else "red1"
        line.stylize(f"black on {colour}", token.start, token.end)
    console.print(f"MLM probability: {probability} ({len(analysed)}/{len(tokens)} tokens analyzed)")
    console.print(line)
    console.print(f"Pseudo-perplexity: {math.exp(-analysed.logprob.mean()):.1f}\n")
