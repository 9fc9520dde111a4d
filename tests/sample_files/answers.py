"""The files of the pages on confidence, attribution and replay."""

import json

import torch
import transformers
from samples import sentences


def reply(pieces, **fields):
    """A chat reply. Each piece is a token, its log-probability, and that of one other token."""
    content = [
        {
            "token": token,
            "logprob": own,
            "top_logprobs": [{"token": token, "logprob": own}, {"token": "?", "logprob": other}],
        }
        for token, own, other in pieces
    ]
    message = {"role": "assistant", "content": "".join(token for token, *_ in pieces)}
    return {"model": "served", "choices": [{"index": 0, "message": message, "logprobs": {"content": content}}]} | fields


def rollouts(module, prompts, length=20, **sampling):
    """What transformers' own sampler writes, with the scores that it sampled from."""
    torch.manual_seed(0)
    ids = torch.tensor(prompts, device=module.device)
    asked = {
        "do_sample": True,
        "top_k": 0,
        "output_scores": True,
        "return_dict_in_generate": True,
        "eos_token_id": None,
    }
    made = module.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, **asked | sampling)
    logprobs = module.compute_transition_scores(made.sequences, made.scores, normalize_logits=True)
    rows = zip(prompts, made.sequences[:, ids.shape[1] :].tolist(), logprobs.tolist(), strict=True)
    return [{"prompt_ids": prompt, "completion_ids": written, "logprobs": values} for prompt, written, values in rows]


def write(folder):
    module = transformers.AutoModelForCausalLM.from_pretrained(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    questions, answers, passages = (sentences(3, 4, seed) for seed in range(3))
    files = {
        "replies.jsonl": [reply([("It", -0.1, -3), (" is", -i / 9, -2)], correct=i < 5) for i in range(9)],
        "extracted.jsonl": [reply([('{"city": "', -0.1, -3), ("Oslo", -0.5, -1), ('"}', -0.1, -3)])],
        "rag.jsonl": [
            {"question": q, "passages": passages, "answer": a} for q, a in zip(questions, answers, strict=True)
        ],
        "rollouts.jsonl": rollouts(module, [[0, 9, 80], [0, 20, 21]], temperature=0.7),
    }
    for name, records in files.items():
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
