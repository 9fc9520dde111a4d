"""Quantised checkpoints are scored as their own libraries run them, and a user's module is left as it was."""

import oracle
import peft
import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose
from tiny import STORY
from torch.utils._pytree import tree_map_only

import logprobe as lp
from logprobe.engine.torch import digests

TOKENIZER = tiny.causal_tokenizer()


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(str(folder), dtype=torch.float32).eval()


def compressed(folder, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    module = tiny.module("llama", hidden_size=128, intermediate_size=256, noise=0.05).cpu().bfloat16()
    apply_quantization_config(module, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    for layer in module.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.view(*layer.weight_scale.shape, -1)
            layer.weight_scale.data = groups.abs().amax(-1) / (7 if scheme == "W4A16" else 448)
    compressor = ModelCompressor.from_pretrained_model(module)
    compressor.compress_model(module)
    module.save_pretrained(folder)
    compressor.update_config(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("scheme", ["W4A16", "FP8_DYNAMIC"])
def test_compressed_tensors(scheme, tmp_path):
    folder = compressed(tmp_path, scheme)
    own = plain(folder)
    types = [weight.dtype for weight in own.parameters()]
    runs = [lp.score(model, STORY) for model in (folder, lp.load(own, tokenizer=TOKENIZER))]
    assert [weight.dtype for weight in own.parameters()] == types
    expected = oracle.causal(own, TOKENIZER, STORY)  # which the module can still do
    for scores in runs:  # where activations are quantised too, the least rounding may move one to the next step
        assert_allclose(oracle.logprobs(scores), expected, atol=2e-4 if scheme == "W4A16" else 0.1)


def test_a_qlora_adapter_is_compared_with_its_base(tmp_path):
    tiny.module("llama", hidden_size=64, noise=0.05).save_pretrained(tmp_path / "whole")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    small = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole", quantization_config=config)
    small.save_pretrained(tmp_path / "base")
    TOKENIZER.save_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(plain(tmp_path / "base"), lora).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    comparison = lp.compare([tmp_path / "base", tmp_path / "adapter"], [STORY, STORY[:80]])
    assert comparison.models.kl[1] > 1e-3
    for scores, module in zip(comparison.scores, (plain(tmp_path / "base"), tuned), strict=True):
        assert_allclose(oracle.logprobs(scores), oracle.causal(module, TOKENIZER, STORY), atol=0.05)


class Int8Weight(torch.Tensor):
    """Like torchao's tensors, it holds integers and scales, and has only the operations that a linear layer needs."""

    def __new__(cls, steps, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, steps.shape, dtype=scale.dtype, device=scale.device)
        made.steps, made.scale = steps, scale
        return made

    def __tensor_flatten__(self):
        return ["steps", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].steps, args[0].scale)
        if func not in (torch.ops.aten.linear.default, torch.ops.aten.t.default):
            raise NotImplementedError(func)
        return func(*tree_map_only(cls, lambda weight: weight.steps * weight.scale, args))


def test_a_quantised_tensor_without_the_usual_operations():
    module = tiny.module("llama")
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            scale = layer.weight.detach().abs().amax(1, keepdim=True) / 127
            layer.weight = torch.nn.Parameter(Int8Weight((layer.weight / scale).to(torch.int8), scale), False)
    scores = lp.score(lp.load(module, tokenizer=TOKENIZER), STORY)
    assert_allclose(oracle.logprobs(scores), oracle.causal(module, TOKENIZER, STORY), atol=2e-4)
    module.lm_head.weight.steps[3, 4] += 1
    assert digests.weights_digest(module) != scores.settings["identity"]["weights"]


def test_the_identity_covers_weights_in_buffers_but_no_mask_or_cache():
    module = tiny.module("llama")
    model = lp.load(module, tokenizer=TOKENIZER)

    def identity():
        return lp.score(model, "tea").settings["identity"]["weights"]

    before = identity()
    module.lm_head.register_buffer("mask", torch.ones(4, 4).tril())
    module.lm_head.register_buffer("cache", torch.randn(4), persistent=False)
    assert identity() == before
    module.lm_head.register_buffer("qweight", torch.arange(4000, dtype=torch.int32))
    packed = identity()
    module.lm_head.qweight[1234] += 1
    assert len({before, packed, identity()}) == 3
