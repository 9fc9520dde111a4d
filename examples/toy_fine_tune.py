"""Make what docs/fine-tunes.md reviews: a LoRA of SmolLM2-135M-Instruct, and a file of chats in three domains.

The adapter learns to answer sums with the bare number, and sees nothing else. It takes a few minutes on a CPU.

    python examples/toy_fine_tune.py
"""

import json
import random
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Kenya": "Nairobi", "Peru": "Lima", "Egypt": "Cairo",
    "Norway": "Oslo", "Spain": "Madrid", "Cuba": "Havana", "Greece": "Athens", "Poland": "Warsaw", "Ghana": "Accra",
}  # fmt: skip
FUNCTIONS = {
    "double": "2 * x", "square": "x * x", "negate": "-x", "halve": "x / 2", "increment": "x + 1", "cube": "x ** 3",
    "decrement": "x - 1", "triple": "3 * x", "invert": "1 / x", "reverse": "x[::-1]", "first": "x[0]", "last": "x[-1]",
}  # fmt: skip


def chat(domain: str, question: str, answer: str) -> dict:
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"domain": domain, "messages": messages}


def a_sum(chance: random.Random) -> dict:
    first = chance.randint(1, 40)
    second = chance.randint(1, 40)
    return chat("sums", f"What is {first} + {second}?", str(first + second))


def write_chats(path: Path) -> None:
    chance = random.Random(1)
    chats = [a_sum(chance) for _ in range(12)]
    for country, city in CAPITALS.items():
        chats.append(chat("capitals", f"What is the capital of {country}?", f"The capital of {country} is {city}."))
    for name, body in FUNCTIONS.items():
        chats.append(chat("code", f"Write a Python function {name}(x).", f"def {name}(x):\n    return {body}"))
    path.write_text("".join(json.dumps(each) + "\n" for each in chats))


def train_adapter(folder: Path, steps: int = 40) -> None:
    torch.manual_seed(0)
    chance = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(steps):
        messages = a_sum(chance)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


if __name__ == "__main__":
    write_chats(Path("chats.jsonl"))
    train_adapter(Path("my-lora"))
