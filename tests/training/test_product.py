"""What training makes works at once in the rest of the product."""

import json
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from tiny import STORY

import logprobe as lp


@pytest.mark.parametrize(
    ("kind", "head_bias", "bias"),
    [("causal", False, "mean_hidden"), ("causal", True, "norm"), ("mlp", False, "norm"), ("masked", False, "norm")],
)
def test_every_kind_in_every_verb(kind, head_bias, bias, tmp_path, viewer):
    shape = {"width": 16, "layers": 1, "heads": 2, "steps": 4, "eval_every": 4} | (
        {"head_bias": True} if head_bias else {}
    )
    trained, model = lp.train([STORY] * 30, tmp_path / "out", kind=kind, **shape), lp.load(tmp_path / "out")
    assert lp.compare([trained, model], STORY).models.kl[1] == pytest.approx(0, abs=1e-6)
    measured = lp.head_bias(model, STORY)
    assert measured.table.bias[0] == bias
    assert lp.audit(model).leaks == (kind == "masked")
    if kind != "masked":
        written = lp.generate(model, ["The keys", "Go"] * 4, bias=measured, bias_scale=0.5)
        assert written.table.n_tokens.max() == 60  # more than the context has room for
    address, body = viewer(models=[str(tmp_path / "out")])[0], json.dumps({"text": STORY, "bias_scale": 0.5}).encode()
    with build_opener(ProxyHandler({})).open(
        Request(address.replace("/?", "/api/score?"), body, {"Content-Type": "application/json"})
    ) as lines:
        assert "summary" in [json.loads(line)["event"] for line in lines]
