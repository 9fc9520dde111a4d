"""peft's adapters, as folders and as modules that change between two calls."""

import copy
import json
from pathlib import Path

import oracle
import peft
import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp
from logprobe.engine.torch import adapters

TEXTS = [STORY[:90], "The ferry left", "The ferry sank"]
KINDS = {
    "lora": lambda **more: peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, **more),
    "ia3": lambda **more: peft.IA3Config(init_ia3_weights=False, **more),
    "prompt": lambda **more: peft.PromptTuningConfig(num_virtual_tokens=4, **more),
    "prefix": lambda **more: peft.PrefixTuningConfig(num_virtual_tokens=4, **more),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|lm_head):UserWarning")


@pytest.fixture
def base(tmp_path):
    tiny.module("llama").save_pretrained(tmp_path / "base")
    tiny.causal_tokenizer().save_pretrained(tmp_path / "base")
    return transformers.AutoModelForCausalLM.from_pretrained(str(tmp_path / "base")).to(tiny.DEVICE)


def adapted(base, kind):
    torch.manual_seed(1)
    return peft.get_peft_model(base, KINDS[kind](task_type="CAUSAL_LM")).eval()


def check(model, module, tokenizer=None, texts=TEXTS):
    scores = lp.score(model, texts)
    for i, text in enumerate(texts):
        ids = oracle.ids_of(tokenizer or tiny.causal_tokenizer(), text)
        with torch.inference_mode():
            logits = module(input_ids=torch.tensor([[0, *ids]], device=tiny.DEVICE)).logits[0, -len(ids) - 1 : -1]
        assert_allclose(oracle.logprobs(scores, i), logits.log_softmax(-1)[range(len(ids)), ids].cpu(), atol=2e-4)
    return scores


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_in_the_verbs(base, kind, tmp_path):
    tuned = adapted(base, kind)
    tuned.save_pretrained(tmp_path / "adapter")
    state = torch.get_rng_state()
    model = lp.load(tmp_path / "adapter", name="tuned")
    assert torch.equal(state, torch.get_rng_state())
    settings = check(model, tuned).settings
    assert (settings["model"], settings["source"]) == ("tuned", str(tmp_path / "adapter"))
    assert "full logits" not in settings["engine"]
    assert model.context_length == (252 if kind in ("prompt", "prefix") else 256)
    assert lp.score(model, STORY * 5).summary["n_scored"] > 256

    best = lp.predict(model, "The ferry", k=1).token_id[0]
    written = lp.generate(model, "The ferry", temperature=0, max_new_tokens=1)
    assert written.continuations == [model.tokenizer.decode([best] if best < len(model.tokenizer) else [])]
    assert lp.compare([tmp_path / "base", model], TEXTS).models.kl[1] > 1e-4
    assert len(lp.head_bias(model, STORY * 5).table) == 1
    Path(tmp_path / "in.txt").write_text(TEXTS[0])
    total = lp.score_corpus(tmp_path / "adapter", tmp_path / "in.txt", tmp_path / "out")["logprob"]
    assert total == pytest.approx(lp.score(model, TEXTS[0]).summary["logprob"], abs=1e-3)


def test_a_masked_models_adapter(masked_folder, tmp_path):
    base = transformers.AutoModelForMaskedLM.from_pretrained(str(masked_folder))
    tuned = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path)
    expected = oracle.masked(tuned, tiny.masked_tokenizer(), "the lighthouse")
    assert_allclose(oracle.logprobs(lp.score(tmp_path, "the lighthouse")), expected, atol=2e-4)


@pytest.mark.parametrize("trained", [None, "modules_to_save", "trainable_token_indices"])
def test_an_adapter_that_adds_tokens_brings_its_tokenizer_and_embeddings(base, tmp_path, trained):
    tokenizer = tiny.causal_tokenizer()
    tokenizer.add_tokens([f"word{i}x" for i in range(tiny.VOCABULARY - len(tokenizer) + 3)])
    base.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    adapted(copy.deepcopy(base), "lora").save_pretrained(tmp_path / "head alone")
    with pytest.raises(lp.LogprobeError, match="without all of their embeddings"):
        lp.load(tmp_path / "head alone")
    options = {"modules_to_save": ["lm_head", "embed_tokens"], "trainable_token_indices": [len(tokenizer) - 1]}
    chosen = {name: value for name, value in options.items() if name == trained}
    tuned = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **chosen)).eval()
    for weight in tuned.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    tuned.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    check(tmp_path / "adapter", tuned, tokenizer, [f"The {tokenizer.decode([len(tokenizer) - 1])} left"])


def test_a_lora_is_merged_for_further_training(base, tmp_path):
    adapted(base, "lora").save_pretrained(tmp_path / "adapter")
    trained = lp.train([STORY] * 20, tmp_path / "run", from_model=tmp_path / "adapter", steps=1, learning_rate=1e-9)
    check(trained, lp.load(tmp_path / "adapter").module)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "/no/such/base"}, "correct base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "doesn't name its base"),
        ({"task_type": "SEQ_CLS"}, "no language-model head"),
        ({"target_modules": ["v_proj"]}, "doesn't fit"),
        ({"r": 3}, "doesn't fit"),
    ],
)
def test_an_adapter_that_would_not_act_as_trained_is_refused(base, tmp_path, change, message):
    adapted(base, "lora").save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(lp.LogprobeError, match=message):
        lp.load(tmp_path / "adapter")


def test_a_relative_base_and_a_stray_config_and_no_peft(base, tmp_path, monkeypatch):
    tuned = adapted(base, "lora")
    tuned.peft_config["default"].base_model_name_or_path = "base"
    tuned.save_pretrained(folder := tmp_path / "runs" / "adapter", save_embedding_layers=False)
    base.config.save_pretrained(folder)
    check(folder, tuned)
    monkeypatch.setattr(adapters, "find_spec", lambda name: None)
    with pytest.raises(lp.LogprobeError, match=r"pip install peft$"):
        lp.load(folder)


@pytest.mark.parametrize("whole", ["merged", "merged and rounded", "base"])
def test_an_adapter_beside_a_whole_model_is_applied_once(base, tmp_path, whole):
    tuned = adapted(copy.deepcopy(base), "lora")
    tuned.save_pretrained(folder := tmp_path / "both")
    model = base if whole == "base" else copy.deepcopy(tuned).merge_and_unload()
    if whole == "merged and rounded":
        model = model.bfloat16()
    model.save_pretrained(folder)
    expected = tuned if whole == "base" else model.float()
    if whole == "merged and rounded":  # which has rounded the buffers too
        expected.model.rotary_emb = base.model.rotary_emb
    assert check(folder, expected).settings["model"] == str(folder)
    if whole != "merged and rounded":  # compare loads it another way
        assert lp.compare([lp.load(expected), folder], TEXTS).models.kl[1] < 1e-6


def test_an_adapter_whose_base_lies_beside_an_earlier_one(base, tmp_path):
    first = adapted(base, "lora")
    first.save_pretrained(tmp_path / "both")
    (merged := first.merge_and_unload()).save_pretrained(tmp_path / "both")
    tiny.causal_tokenizer().save_pretrained(tmp_path / "both")
    merged.name_or_path = str(tmp_path / "both")
    (second := adapted(merged, "ia3")).save_pretrained(tmp_path / "second")
    check(tmp_path / "second", second)


@pytest.mark.parametrize(
    ("named", "message"), [("base", "neither"), ("gone", "can't be loaded"), ("both", "this very folder")]
)
def test_an_adapter_that_may_or_may_not_be_merged_is_refused(base, tmp_path, named, message):
    tuned = adapted(base, "lora")
    tuned.peft_config["default"].base_model_name_or_path = str(tmp_path / named)
    tuned.save_pretrained(tmp_path / "both", save_embedding_layers=False)
    tiny.module("llama", noise=0.5).save_pretrained(tmp_path / "both")
    with pytest.raises(lp.LogprobeError, match=f"may or may not be merged.*{message}.*move adapter_config.json"):
        lp.load(tmp_path / "both")


@pytest.mark.parametrize("kind", KINDS)
def test_switched_off_and_on(base, kind):
    tuned = adapted(base, kind)
    with tuned.disable_adapter():
        model = lp.load(tuned)
        off = check(model, tuned)
    assert check(model, tuned).settings["identity"] != off.settings["identity"]


def test_virtual_tokens_switched_off_inside_a_mixed_precision_trainer(base):
    tuned = adapted(base.cpu(), "prefix")
    with tuned.disable_adapter():
        expected = lp.score(lp.load(tuned), TEXTS).tokens
    tiny.prepare_for_mixed_precision(tuned)
    with tuned.disable_adapter():
        assert lp.score(lp.load(tuned), TEXTS).tokens.equals(expected)


def test_added_by_transformers_then_swapped_and_scaled(base):
    model = lp.load(base)
    identities = [check(model, base).settings["identity"]["weights"]]
    for name in ("first", "second"):
        base.add_adapter(KINDS["lora"](), name)
        identities.append(check(model, base).settings["identity"]["weights"])
    base.set_adapter("first")
    identities.append(check(lp.load(base), base).settings["identity"]["weights"])
    with peft.helpers.rescale_adapter_scale(base, 0.5):
        identities.append(check(model, base).settings["identity"]["weights"])
    assert len(set(identities)) == 5


def test_a_fresh_lora_on_the_head_that_is_then_trained_and_merged(base):
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=["lm_head"], task_type="CAUSAL_LM"))
    model = lp.load(tuned)
    check(model, tuned)
    base.lm_head.lora_B["default"].weight.data.normal_()
    check(model, tuned)
    tuned.merge_adapter()
    check(model, tuned)


def test_tokens_added_and_the_head_resized_after_loading():
    tokenizer = tiny.causal_tokenizer()
    module = tiny.module("gpt2", vocab_size=len(tokenizer))
    model = lp.load(module, tokenizer=tokenizer)
    check(model, module, tokenizer, ["a zebra"])
    tokenizer.add_tokens(["zebra"])
    module.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    assert check(model, module, tokenizer, ["a zebra"]).tokens.token.tolist()[-1] == "zebra"
