"""Does `evaluate --contamination` flag a task after one pass of training over it, and no other task?"""

import argparse
import copy
from pathlib import Path

import pandas as pd
import torch

import logprobe as lp


def after_one_pass(base: lp.Model, texts: list[str], rate: float) -> lp.Model:
    module = copy.deepcopy(base.module).train().requires_grad_()
    optimizer = torch.optim.AdamW(module.parameters(), rate)
    for text in texts:
        ids = torch.tensor([[base.tokenizer.eos_token_id, *base.tokenizer(text).input_ids]], device=base.device)
        module(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return lp.load(module.eval(), tokenizer=base.tokenizer, name="after one pass")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arc", type=Path, required=True, help="JSON Lines with query, choices and gold")
    parser.add_argument("--others", type=Path, nargs="+", required=True, help="unrelated tasks, as JSON Lines or csv")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--items", type=int, default=100)
    parser.add_argument("--rate", type=float, default=1e-4)
    args = parser.parse_args()
    arc = pd.read_json(args.arc, lines=True).sample(2 * args.items, random_state=0)
    tasks = {"trained on": lp.read(arc[: args.items]), "other questions": lp.read(arc[args.items :])}
    for path in args.others:
        tasks[path.name.partition(".")[0]] = lp.read(lp.read(path).table.sample(args.items, random_state=0))
    learned = [f"{row.query.strip()}\nAnswer: {row.choices[row.gold]}" for row in arc[: args.items].itertuples()]
    torch.manual_seed(0)
    model = lp.load(args.model)
    evaluation = lp.evaluate([model, after_one_pass(model, learned, args.rate)], tasks, contamination=True)
    print(evaluation.contamination.drop(columns=["step", "metric"]).round(2).to_string(index=False))
