"""A tokenizer that is not the model's is refused, and every one that may be is taken."""

import json

import pytest
import tiny
import transformers
from tokenizers import Tokenizer

import logprobe as lp


def with_tokens(change):
    rules = json.loads(tiny.causal_tokenizer().backend_tokenizer.to_str())
    change(rules)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(rules)), bos_token="<s>")


def swapped():
    def swap(rules):
        ids = rules["model"]["vocab"]
        ids["a"], ids["b"] = ids["b"], ids["a"]

    return with_tokens(swap)


def test_a_folder_refuses_another_tokenizer(causal_folder, masked_folder, cli):
    with pytest.raises(lp.LogprobeError, match="is 'b', and for the model 'a'"):
        lp.load(causal_folder, tokenizer=swapped())
    ran = cli("compare", "-m", causal_folder, "--tokenizer", masked_folder, "-t", "tea")
    assert (ran.status, "other tokens" in ran.err) == (2, True)


def test_added_and_renamed_special_tokens_are_taken(causal, causal_folder):
    def rename(rules):
        rules["model"]["vocab"]["<|user|>"] = rules["model"]["vocab"].pop("<mask>")
        rules["added_tokens"][3]["content"] = "<|user|>"

    tokenizer = with_tokens(rename)
    tokenizer.add_tokens(["zebra"])
    got = lp.score(lp.load(causal_folder, tokenizer=tokenizer), "tea")
    assert got.summary["logprob"] == pytest.approx(lp.score(causal, "tea").summary["logprob"], abs=1e-4)


def test_a_model_without_a_tokenizer_and_a_random_module_take_any(causal, causal_folder, tmp_path):
    causal.module.save_pretrained(tmp_path)
    lp.load(tmp_path, tokenizer=swapped())
    module = transformers.AutoModelForCausalLM.from_pretrained(causal_folder)
    for name in (str(causal_folder), "/no/such/folder", "runs/gone"):
        module.name_or_path = name
        lp.load(module, tokenizer=swapped())


def test_a_trained_module_refuses_another_tokenizer(distilgpt2):
    with pytest.raises(lp.LogprobeError, match="other tokens than distilbert/distilgpt2"):
        lp.load(distilgpt2.module, tokenizer=tiny.causal_tokenizer())
