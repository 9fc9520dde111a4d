"""Every verb gives the CPU's numbers under the rules of a GPU, of two GPUs, of a GPU that is too small, and of MPS."""

import json
import warnings
from functools import partial

import httpx
import numpy as np
import pytest
import tiny
import tiny_media
import torch
import transformers
from imitation import imitating
from numpy.testing import assert_allclose
from samples import sentences
from tiny import STORY

import logprobe as lp
from logprobe.engine.torch import network, placement, products

pytestmark = [
    pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="the imitation runs on a CPU"),
    pytest.mark.filterwarnings("ignore::logprobe.LogprobeWarning"),
]
TEXTS = sentences(12, 10)
LAYERS = 6
MACHINES = {"one GPU": ["cuda:0"], "two GPUs": ["cuda:0", "cuda:1"], "small GPU": ["cuda:0"], "mps": ["mps"]}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("devices")
    sizes = {"num_key_value_heads": 2, "num_hidden_layers": LAYERS}
    t5 = transformers.T5Config(vocab_size=600, d_model=32, d_ff=64, d_kv=8, num_layers=2, decoder_start_token_id=0)
    modules = {
        "llama": tiny.module("llama", **sizes),
        "other": tiny.module("llama", noise=0.16, **sizes),
        "gpt2": tiny.module("gpt2", num_hidden_layers=LAYERS),
        "bert": tiny.module("bert", masked=True, num_hidden_layers=LAYERS),
        "gemma2": tiny.module("gemma2", head_dim=8, **sizes),
        "mixtral": tiny.module("mixtral", num_local_experts=3, **sizes),
        "t5": transformers.T5ForConditionalGeneration(t5),
    }
    for name, module in modules.items():
        module.to(torch.float32 if name == "gpt2" else torch.bfloat16).save_pretrained(root / name)
        (tiny.masked_tokenizer() if name == "bert" else tiny.causal_tokenizer()).save_pretrained(root / name)
    for family in ("qwen2_5_vl", "whisper"):
        tiny_media.save(family, root / family)
    return root


@pytest.fixture(autouse=True)
def fresh_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LOGPROBE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(products, "_WORTHWHILE", 0)  # so that no timed trial decides


def corpus(load, folder):
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    lp.score_corpus(load("llama"), folder / "a.jsonl", folder / "out", progress=False)
    return lp.open(folder / "out").texts.logprob


def everything(load, _):
    options = {"entropy": True, "rank": True, "top_k": 2, "word_boundary": True, "layers": [1, 3]}
    scores = lp.score(load("llama"), TEXTS, measures=["binoculars", "min_k_plus"], reference=load("other"), **options)
    return [*scores.tokens.entropy_bits, *scores.words.logprob_corrected, *scores.texts.binoculars]


def sweep(load, _):
    sizes = {"prompt_tokens": 4, "max_new_tokens": 3, "bias_scales": [1, 0.5], "temperatures": [0.9]}
    return len(lp.sweep(load("gpt2"), TEXTS[:10], judge=load("llama"), **sizes).table)


def generate(load, _):
    lp.generate(load("llama"), TEXTS[:2], max_new_tokens=3, top_p=0.9, bias_scale=0.5)
    return lp.generate(load("llama"), TEXTS[:2], max_new_tokens=4, temperature=0).texts.continuation.str.len()


def after_media(family, load, _):
    media = {tiny_media.keyword(family): [tiny_media.medium(family, i % 2) for i in range(4)]}
    scores = lp.score(load(family), sentences(4, 3), **media)
    assert "cached prompts" in scores.settings["engine"]
    return scores.texts.logprob


def replay(load, folder):
    rollout = {"prompt_ids": [0, 50, 60], "completion_ids": [70, 80, 90], "logprobs": [-2.0, -3.0, -1.0]}
    (folder / "rollouts.jsonl").write_text(json.dumps(rollout) + "\n")
    return lp.replay(load("llama"), folder / "rollouts.jsonl").tokens.gap


VERBS = {
    "score": everything,
    "context": lambda load, _: lp.score(load("llama"), TEXTS * 8, context=STORY).texts.logprob,
    "capped head": lambda load, _: lp.score(load("gemma2"), TEXTS).texts.logprob,
    "experts": lambda load, _: lp.score(load("mixtral"), TEXTS).texts.logprob,
    "masked": lambda load, _: lp.score(load("bert"), TEXTS[:3], top_k=2).texts.logprob,
    "encoder-decoder": lambda load, _: lp.score(load("t5"), TEXTS, context=TEXTS[::-1]).texts.logprob,
    "image": partial(after_media, "qwen2_5_vl"),
    "recording": partial(after_media, "whisper"),
    "half": lambda load, _: lp.score(load("llama", dtype="bfloat16"), TEXTS).summary["n_scored"],
    "pairs": lambda load, _: lp.pairs(load("llama"), TEXTS[:6], TEXTS[6:]).summary["accuracy"],
    "choose": lambda load, _: lp.choose(load("llama"), [TEXTS[:3]], context="So").choices.logprob,
    "predict": lambda load, _: lp.predict(load("llama"), "The keys", k=3).logprob,
    "compare": lambda load, _: lp.compare([load("llama"), load("other")], TEXTS).models.kl[1],
    "fit_temperature": lambda load, _: lp.fit_temperature(load("llama"), TEXTS).summary["temperature"],
    "head_bias": lambda load, _: lp.head_bias(load("gpt2"), STORY * 5).table.alpha,
    "generate": generate,
    "sweep": sweep,
    "corpus": corpus,
    "evaluate": lambda load, _: lp.evaluate([load("llama"), load("other")], {"text": TEXTS}).table.value,
    "attribute": lambda load, _: lp.attribute(load("llama"), TEXTS[0], TEXTS[1:3], question="Why?").table.delta_bits,
    "replay": replay,
}


@pytest.fixture(scope="module")
def on_cpu():
    return {}


# The other verbs take every path through the engine that these do.
ALIKE = ["half", "pairs", "choose", "predict", "sweep", "corpus", "masked", "evaluate", "attribute", "replay"]


@pytest.mark.parametrize(
    ("verb", "machine"), [(verb, each) for verb in VERBS for each in (["one GPU"] if verb in ALIKE else MACHINES)]
)
def test_a_verb_gives_the_numbers_of_the_cpu(verb, machine, folders, on_cpu, tmp_path_factory, monkeypatch):
    def run(**where):
        load = lambda name, **options: lp.load(folders / name, **where, **options)  # noqa: E731
        return np.asarray(VERBS[verb](load, tmp_path_factory.mktemp("run")), float)

    if verb not in on_cpu:
        on_cpu[verb] = run()
    if machine == "small GPU":
        monkeypatch.setattr(placement, "_SHARE_FOR_WEIGHTS", 5e-5)
        monkeypatch.setattr(placement, "_SHARE_WHEN_STREAMED", 2e-5)
    with imitating(*MACHINES[machine]) as devices:
        found = run(device="auto")
    assert_allclose(found, on_cpu[verb], atol=2e-3, rtol=1e-4)
    assert not devices.counts["mixed devices"]  # which a trial would have swallowed
    assert len(devices.peak) == len(MACHINES[machine])


@pytest.mark.parametrize("machine", ["one GPU", "mps"])
def test_auditing_and_training(machine, folders, tmp_path):
    with imitating(*MACHINES[machine]) as devices:
        assert not lp.audit(lp.load(folders / "gpt2")).leaks
        sizes = {"steps": 2, "context_length": 16, "progress": False}
        lp.train(TEXTS * 4, tmp_path / "new", layers=1, width=32, **sizes)
        tuned = lp.train(TEXTS * 4, tmp_path / "tuned", from_model=folders / "llama", **sizes)
        assert tuned.device.type == MACHINES[machine][0][:4]
    assert not devices.counts["mixed devices"]


def test_the_viewer(viewer, folders):
    with imitating("cuda:0") as devices:
        address, _ = viewer(models=[str(folders / "llama")])
        request = {"model": str(folders / "llama"), "text": STORY}
        reply = httpx.post(address.replace("/?", "/api/score?"), json=request, timeout=60)
    assert reply.status_code == 200
    assert "error" not in [json.loads(line)["event"] for line in reply.text.splitlines()]
    assert devices.counts["cuda to cpu"]


def test_two_gpus_keep_every_shortcut_and_share_the_weights(folders):
    with imitating("cuda:0", "cuda:1") as devices:
        model = lp.load(folders / "llama", device="auto")
        held = list(devices.used.values())
        engine = lp.score(model, TEXTS).settings["engine"]
    assert "prefix trees, cached trunks, narrowed last layer, fused layers, chunked head" in engine
    assert max(held) < 2 * min(held)
    assert sum(held) < 1.1 * (folders / "llama/model.safetensors").stat().st_size


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """The folder of a model of 10 MB, in 32 layers."""
    folder = tmp_path_factory.mktemp("deep")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 32, "vocab_size": 512}
    tiny.module("llama", noise=0.02, **sizes).bfloat16().save_pretrained(folder)
    tiny.causal_tokenizer().save_pretrained(folder)
    return folder


def test_models_that_are_larger_than_the_device_are_streamed_and_get_their_kl(deep):
    expected = lp.score(deep, TEXTS[:3]).texts.logprob
    with imitating("cuda:0", memory=6_000_000) as devices, warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        comparison = lp.compare([deep, deep], TEXTS[:3], limits={"kl": 1e-4})
    assert "streamed layers" in [getattr(note.message, "kind", None) for note in notes]
    assert "streamed layers" in comparison.scores[0].settings["engine"]
    assert_allclose(comparison.scores[1].texts.logprob, expected, atol=1e-3)
    assert comparison.passed
    assert devices.counts["fetched ahead"] > 16


def test_a_layer_that_cannot_fit_is_refused_before_any_is_moved(deep):
    with imitating("cuda:0", memory=300_000) as devices, pytest.raises(lp.LogprobeError, match="One layer") as raised:
        lp.load(deep)
    assert (raised.value.kind, raised.value.option) == ("out of memory", "device")
    assert devices.peak[torch.device("cuda:0")] < 100


def test_products_are_split_only_where_that_is_exact_and_faster(folders, monkeypatch, tmp_path):
    def engine(cache):
        monkeypatch.setenv("LOGPROBE_CACHE", str(tmp_path / cache))
        with imitating("cuda:0"):
            return lp.score(folders / "llama", TEXTS).settings["engine"]

    assert "terms of bfloat16" in engine("both")
    with monkeypatch.context() as patch:
        patch.setattr(products, "_WORTHWHILE", 1000)
        assert "bfloat16" not in engine("slow")
    split = products.split_product
    monkeypatch.setattr(products, "split_product", lambda inputs, weight, terms: split(inputs, weight, terms - 1))
    assert "2 terms" not in engine("one term too few")
    monkeypatch.setattr(products, "_SPLIT_ERROR", 1)  # then the model's own trial must notice
    assert "2 terms" not in engine("lax")


@pytest.mark.parametrize(("terms", "error"), [(2, 1e-5), (3, 3e-7)])
def test_a_split_product_is_the_float32_one(terms, error):
    inputs, weight = torch.randn(3, 20, 64) * torch.logspace(-3, 3, 64), torch.randn(50, 64).bfloat16()
    with imitating("cuda:0"):
        found = products.split_product(inputs.cuda(), weight.cuda(), terms).cpu()
    expected = inputs.double() @ weight.double().T
    assert torch.dist(found, expected) < error * expected.norm()


def test_running_out_of_memory_in_a_trial_is_not_remembered(folders, monkeypatch):
    def fail(*args, **inputs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(network.Network, "features", fail)
        with pytest.raises(lp.LogprobeError, match="short trial"):
            lp.score(folders / "llama", TEXTS)
    assert "prefix trees" in lp.score(folders / "llama", TEXTS).settings["engine"]


def test_long_rows_avoid_the_math_kernel_and_results_wait_on_the_device(folders, monkeypatch):
    monkeypatch.setattr(network.Budget, "for_device", lambda device: network.Budget(200, 200, 200))
    with imitating("cuda:0") as devices:
        model = lp.load(folders / "llama")
        lp.score(model, "warm")
        features, copied = network.Network.features, []

        def watched(*args, **inputs):
            copied.append(devices.counts["cuda to cpu"])
            return features(*args, **inputs)

        monkeypatch.setattr(network.Network, "features", watched)
        lp.score(model, [f"{i} {STORY} {STORY}" for i in range(4)])
    assert len(copied) >= 4
    assert len(set(copied)) == 1
    assert not devices.counts["attention in the math kernel"]


def test_cudnns_own_switch_works_during_and_after_a_run(folders):
    def use_it(*call):
        with torch.backends.cudnn.flags(enabled=False):
            pass
        seen.add(torch.backends.cudnn.allow_tf32)

    seen = set()
    with imitating("cuda:0"):
        model = lp.load(folders / "gpt2")
        model.module.transformer.register_forward_hook(use_it)
        lp.score(model, "tea")
    assert (seen, torch.backends.cudnn.allow_tf32) == ({False}, True)


def test_mps_gives_its_memory_back(folders):
    with imitating("mps") as devices:
        lp.score(folders / "gpt2", TEXTS)
    assert devices.counts["emptied"]


def test_mps_streams_without_cuda_and_writes_no_product_into_a_slice(folders, monkeypatch):
    expected = lp.score(folders / "llama", TEXTS).texts.logprob
    size = (folders / "llama/model.safetensors").stat().st_size
    monkeypatch.setattr(placement, "free_memory", lambda device: size // 3)
    monkeypatch.setattr("logprobe.engine.torch.lazy._BLOCK_ELSEWHERE", 16 * 32)
    monkeypatch.setattr(torch._utils, "_get_available_device_type", lambda: "mps")  # which torch.cuda.stream asks
    mm, outs = torch.mm, []
    monkeypatch.setattr(torch, "mm", lambda *both, **rest: outs.append(rest.get("out")) or mm(*both, **rest))
    with imitating("mps"), pytest.warns(lp.LogprobeWarning, match="fetched from the host"):
        found = lp.score(folders / "llama", TEXTS).texts.logprob
    assert_allclose(found, expected, atol=1e-3)
    assert all(out is None or out.is_contiguous() for out in outs)


def test_an_optimiser_that_does_not_fit_is_an_error_with_the_fix(tmp_path, monkeypatch):
    def fail(*args, **options):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.optim.AdamW, "step", fail)
    with pytest.raises(lp.LogprobeError, match="optimiser's state"):
        lp.train(TEXTS * 4, tmp_path / "new", layers=1, width=32, steps=2, context_length=16, progress=False)
