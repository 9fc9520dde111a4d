"""An MLP that predicts the next character far too well, three attempts to fix it, and a causal MLP.

python examples/leaky_mlp.py [TEXT_FILE] [--steps N]
logprobe audit examples/leaky_mlp.py:leaky
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

import logprobe as lp

SEQ_LEN, BATCH = 16, 64
TRIALS = 2000  # sequences that each accuracy is measured on
VOCABULARY = 128  # ASCII. No text holds id 0, which stands for a hidden input
CLASSES = 27  # the next letter in either case, or 0 for any other character
LAYOUT = {"time_dim": 0, "batch_dim": 1}


class FlatMLP(nn.Module):
    """[seq_len, batch] to [seq_len, batch, classes]. Its first layer takes in the whole sequence."""

    def __init__(self, classes=CLASSES, mask_logits=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.hidden = nn.Linear(SEQ_LEN * 16, 512)
        self.output = nn.Linear(512, SEQ_LEN * classes)
        self.mask_logits = mask_logits

    def forward(self, x):
        flat = self.embedding(x.T).flatten(1)
        logits = self.output(self.hidden(flat).relu()).unflatten(1, (SEQ_LEN, -1))
        if self.mask_logits:  # attention's triangle, on a matrix of positions × classes
            logits = logits.masked_fill(torch.ones(logits.shape[1:]).triu(1).bool(), -1e4)
        return logits.transpose(0, 1)


def leaky():
    """A factory for the command line."""
    return {"model": FlatMLP(), "example": torch.randint(VOCABULARY, (SEQ_LEN, 4)), **LAYOUT}


def batch(ids, size, shifted):
    """X of [seq_len, batch] and one-hot Y of [seq_len, batch, classes]. The last position has no label."""
    x = ids[torch.arange(SEQ_LEN)[:, None] + torch.randint(len(ids) - SEQ_LEN, (size,))]
    if shifted:
        y = nn.functional.one_hot(x[1:], VOCABULARY)
    else:
        letter = (x[1:] | 32) - ord("a") + 1
        y = nn.functional.one_hot(letter * ((letter >= 1) & (letter <= 26)), CLASSES)
    return x, torch.cat([y, torch.zeros_like(y[:1])]).float()


def train(model, ids, shifted, steps):
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for _ in range(steps):
        x, y = batch(ids, BATCH, shifted)
        optimiser.zero_grad()
        lp.nn.CausalMLP.loss(model(x), y).backward()
        optimiser.step()
        schedule.step()


@torch.no_grad()
def accuracy(model, x, y):
    return (model(x).argmax(-1) == y.argmax(-1))[:-1].float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="a text; by default Python's own reference manual")
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    if options.file and not options.file.is_file():
        parser.error(f"there is no file {options.file}")
    text = options.file.read_text(errors="replace") if options.file else " ".join(topics.values())
    ids = torch.tensor(list(" ".join(text.split()).encode("ascii", "replace")))
    cut = len(ids) * 9 // 10
    if len(ids) - cut <= SEQ_LEN or options.steps < 1:
        parser.error("give a text of some hundred characters or more, and at least one step")
    attempts = {
        "leaky MLP": FlatMLP,
        "logit masking": lambda: FlatMLP(mask_logits=True),
        "shifted labels alone": lambda: FlatMLP(VOCABULARY),
        "input masking": lambda: lp.nn.mask_future(FlatMLP(), time_dim=0),
        "CausalMLP": lambda: lp.nn.CausalMLP(VOCABULARY, CLASSES, SEQ_LEN, width=64, time_dim=0),
    }
    print(f"{'':22}{'training':>9}{'future withheld':>17}{'commonest class':>17}  audit")
    for name, build in attempts.items():
        torch.manual_seed(0)
        shifted = name == "shifted labels alone"
        seen, unseen = batch(ids[:cut], TRIALS, shifted), batch(ids[cut:], TRIALS, shifted)
        model = build()
        train(model, ids[:cut], shifted, options.steps)
        withheld = accuracy(lp.nn.mask_future(model, time_dim=0), *unseen)
        commonest = unseen[1][:-1].mean((0, 1)).max().item()
        x, y = batch(ids[:cut], BATCH, shifted)
        audit = lp.audit(model, x, labels=y, **LAYOUT)
        verdict = f"leaks: sees {audit.reach} ahead, in layer {audit.layer!r}" if audit.leaks else "no leak found"
        print(f"{name:22}{accuracy(model, *seen):9.2%}{withheld:17.2%}{commonest:17.2%}  {verdict}", flush=True)


if __name__ == "__main__":
    main()
