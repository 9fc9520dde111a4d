"""Texts after images and recordings get the scores of plain transformers, in every family and by every shortcut."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tiny_media
import torch
from numpy.testing import assert_allclose
from tiny import STORY
from tiny_media import FAMILIES, after_messages, expected, keyword, medium, picture, sound

import logprobe as lp
from logprobe.engine.protocol import backend_of
from logprobe.engine.torch.backend import TorchBackend
from logprobe.engine.torch.batches import Shortcuts
from logprobe.engine.torch.media import MediaNetwork

ROWS = [
    (0, "", "The ferry left."),
    (1, "the sea", "She drank tea"),
    (0, "", STORY[:120]),
    (0, "the dog would not bark", "tea"),
    (1, "the sea", "7 cats"),
]


@cache
def built(family):
    module, processor = tiny_media.build(family)
    return module, processor, lp.load(module, tokenizer=processor)


def check(family, model=None):
    module, processor, own = built(family)
    seeds, questions, texts = zip(*ROWS, strict=True)
    media = [medium(family, seed) for seed in seeds]
    given = {keyword(family): media} | ({"language": "de"} if family == "whisper" else {})
    scores = lp.score(model or own, texts, context=questions, **given)
    wanted = [expected(family, module, processor, *row, "de") for row in zip(media, questions, texts, strict=True)]
    assert_allclose(scores.tokens.logprob, np.concatenate(wanted), atol=2e-4)
    assert scores.texts.text.tolist() == list(texts)
    return scores


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_scores_as_its_own_forward_pass_does(family):
    assert "media encoded once, cached prompts" in check(family).settings["engine"]


@pytest.mark.parametrize("family", ["gemma3", "paligemma", "qwen2_5_vl", "whisper"])
@pytest.mark.parametrize("shortcuts", [Shortcuts(), Shortcuts(encoded_once=True)])
def test_the_slow_ways_give_the_same(family, shortcuts, monkeypatch):
    monkeypatch.setattr(TorchBackend, "optimized_for", lambda self, window: replace(self, shortcuts=shortcuts))
    check(family)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5", "qwen2_audio", "whisper", "trocr"])
def test_a_folder_brings_its_processor(family, tmp_path):
    check(family, lp.load(tiny_media.save(family, tmp_path)))


def test_the_probe_rejects_a_cache_that_loses_the_positions(monkeypatch):
    monkeypatch.setattr("logprobe.engine.torch.media._OFFSET", "no such attribute")
    run = MediaNetwork._continue

    def forgetting(self, *args):
        self.module.model.rope_deltas = None
        return run(self, *args)

    monkeypatch.setattr(MediaNetwork, "_continue", forgetting)
    module, processor, _ = built("qwen2_5_vl")
    assert "cached prompts" not in check("qwen2_5_vl", lp.load(module, tokenizer=processor)).settings["engine"]


@pytest.mark.parametrize("family", ["llava", "paligemma", "whisper"])
def test_each_distinct_medium_is_encoded_once(family):
    module, processor = tiny_media.build(family)
    calls = []
    encoder = module.get_encoder(None if family == "whisper" else "image")
    encoder.register_forward_hook(lambda *call: calls.append(1))
    model = lp.load(module, tokenizer=processor)
    lp.score(model, "a", **{keyword(family): medium(family, 5)})
    calls.clear()
    media = [medium(family, seed % 3) for seed in range(12)]
    lp.score(model, STORY.split()[:12], context=["tea", "the sea"] * 6, **{keyword(family): media})
    assert len(calls) == 3


def test_a_kept_prompt_serves_the_next_call_until_the_weights_change():
    module, processor = tiny_media.build("qwen2_5_vl")
    model = lp.load(module, tokenizer=processor)
    for scale in (1, 1, 2):
        with torch.no_grad():
            module.model.visual.patch_embed.proj.weight.mul_(scale)
        found = lp.score(model, "The keys are here", image=picture(0)).tokens.logprob
        assert_allclose(
            found, expected("qwen2_5_vl", module, processor, picture(0), "", "The keys are here"), atol=2e-4
        )


def turn(role, *parts):
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each} for each in parts
    ]
    return {"role": role, "content": content}


@pytest.mark.parametrize("family", ["idefics3", "llava", "qwen3_vl", "gemma3"])
def test_each_turn_sees_the_images_before_it(family):
    module, processor, model = built(family)
    a, b = picture(0), picture(1)
    chats = [
        [turn("user", "Hi"), turn("assistant", "tea"), turn("user", a, "and", b), turn("assistant", "the sea")],
        [turn("user", "No image"), turn("assistant", "The keys")],
        [turn("user", "This:", b), turn("assistant", "a dog"), turn("user", a), turn("assistant", "cats")],
    ]
    wanted = []
    for chat in chats:
        for i in range(1, len(chat), 2):
            images = [part["image"] for each in chat[:i] for part in each["content"] if "image" in part]
            wanted.append(after_messages(module, processor, chat[:i], images, chat[i]["content"][0]["text"] + "<end>"))
    wanted[2] = lp.score(model, chats[1]).tokens.logprob  # whatever stands beside it
    assert_allclose(lp.score(model, chats).tokens.logprob, np.concatenate(wanted), atol=2e-4)


def test_an_empty_turn_leaves_the_others_their_images():
    _, _, model = built("llava")
    last = [turn("user", picture(2)), turn("assistant", "cats")]
    chat = [turn("user", picture(0)), turn("assistant", ""), turn("user", picture(1)), turn("assistant", "tea")]
    together = lp.score(model, [chat, last], eos=False).texts.logprob
    assert together[1] == pytest.approx(lp.score(model, last, eos=False).texts.logprob[0], abs=1e-4)


def test_eos_is_the_marker_that_ends_a_turn():
    module, processor, model = built("llava")
    found = lp.score(model, ["", "  the sea "], image=picture(0), eos=True)
    assert_allclose(
        found.tokens.logprob, expected("llava", module, processor, picture(0), "", "the sea<end>"), atol=2e-4
    )
    assert found.words.word.tolist() == ["the", "sea"]


def test_a_typed_placeholder_is_text_in_an_answer_and_the_place_of_the_image_in_a_question():
    module, processor, model = built("llava")
    assert lp.score(model, "tea", context="<image>\nWhat?", image=picture(0)).texts.logprob[0] == (
        pytest.approx(expected("llava", module, processor, picture(0), "What?", "tea").sum(), abs=1e-3)
    )
    with pytest.warns(lp.LogprobeWarning, match="special token"):
        tokens = lp.score(model, "an <image> here", image=picture(0)).tokens
    assert processor.image_token_id not in tokens.token_id.tolist()


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", "paligemma", "whisper", "trocr"])
def test_the_gain_is_that_of_the_medium_alone(family):
    module, processor, model = built(family)
    blank = {"whisper": (np.zeros(9), 16_000), "trocr": picture(0).point(lambda _: 255)}
    blank["paligemma"] = blank["trocr"]
    scores = lp.score(
        model, "She drank tea", context="the sea", context_gain=True, **{keyword(family): medium(family, 0)}
    )
    language = scores.settings.get("language")
    alone = expected(family, module, processor, blank.get(family), "the sea", "She drank tea", language).sum()
    assert scores.words.logprob_alone.sum() == pytest.approx(alone, abs=1e-3)
    assert scores.texts.gain_bits[0] == pytest.approx((scores.texts.logprob[0] - alone) / np.log(2), abs=1e-3)


def test_whispers_language_is_detected_for_each_recording():
    module, processor, model = built("whisper")
    recordings = [(sound(seed), 16_000) for seed in range(4)]
    scores = lp.score(model, ["tea"] * 4, audio=recordings)
    start, *codes = processor.tokenizer.convert_tokens_to_ids(tiny_media.WHISPER_TOKENS[:4])
    for recording, row in zip(recordings, scores.texts.itertuples(), strict=True):
        heard = processor.feature_extractor(recording[0], sampling_rate=16_000, return_tensors="pt").to(module.device)
        logits = module(**heard, decoder_input_ids=torch.tensor([[start]], device=module.device)).logits[0, 0, codes]
        assert row.language == ["en", "de", "fr"][logits.argmax()]
        assert row.logprob == pytest.approx(
            expected("whisper", module, processor, recording, "", "tea", row.language).sum(), abs=1e-3
        )
    assert scores.texts.language[0] in scores.settings["language"]
    assert lp.score(model, "tea", audio=recordings[3]).texts.language[0] == scores.texts.language[3]
    assert lp.score(model, "tea", audio=recordings[3], language="French").settings["language"] == "fr"


def test_text_alone_keeps_its_trees():
    _, _, model = built("llava")
    lp.score(model, "tea", image=picture(0))
    assert backend_of(model).processor is None
    assert "prefix trees" in lp.score(model, "tea").settings["engine"]


@pytest.mark.parametrize(
    ("family", "given", "kind"),
    [
        ("whisper", {}, "no media"),
        ("trocr", {}, "no media"),
        ("whisper", {"image": picture(0)}, "wrong medium"),
        ("llava", {"audio": (sound(0), 16_000)}, "wrong medium"),
        ("whisper", {"audio": (sound(0, 2.01), 16_000)}, "long recording"),
        ("qwen2_audio", {"audio": (sound(0, 2.01), 16_000)}, "long recording"),
        ("whisper", {"audio": (sound(0), 16_000), "language": "Elvish"}, "bad value"),
        ("llava", {"image": picture(0), "language": "en"}, "unused option"),
        ("llava", {"image": picture(0), "window": 20}, "long text"),
        ("llava", {"image": picture(0), "layers": "all"}, "unsupported option"),
        ("llava", {"image": [picture(0)] * 2}, "bad value"),
        ("qwen2_5_vl", {"image": picture(0, (900, 4))}, "bad media"),
    ],
)
def test_what_a_model_cannot_take_is_refused(family, given, kind):
    with pytest.raises(lp.LogprobeError) as refusal:
        lp.score(built(family)[2], "She drank tea", **given)
    assert refusal.value.kind == kind


def test_a_text_model_refuses_media(causal, masked, causal_folder):
    for model in (causal, masked, causal_folder):
        with pytest.raises(lp.LogprobeError, match="takes text alone"):
            lp.score(model, "tea", image=picture(0))


def test_a_decoder_gets_its_tokenizers_start_token_if_it_would_write_it():
    module, processor = tiny_media.build("trocr")
    module.decoder.output_projection.register_forward_hook(lambda layer, args, logits: logits.index_fill(2, first, 50))
    first = torch.zeros(1, dtype=torch.int64, device=module.device)
    for model, n_start in [(built("trocr")[2], 1), (lp.load(module, tokenizer=processor), 2)]:
        assert lp.score(model, "tea", image=picture(0)).tokens.context_length[0] == n_start


def test_no_prompt_is_kept_past_a_hook():
    module, processor = tiny_media.build("llava")
    strength = [1.0]
    module.model.multi_modal_projector.register_forward_hook(lambda layer, args, output: strength[0] * output)
    model = lp.load(module, tokenizer=processor)
    for strength[0] in (1.0, -2.0):
        found = lp.score(model, "tea", image=picture(0)).tokens.logprob
        assert_allclose(found, expected("llava", module, processor, picture(0), "", "tea"), atol=2e-4)


def test_a_candidate_that_outgrows_the_window_is_refused():
    with pytest.raises(lp.LogprobeError, match="window holds"):
        lp.predict(built("whisper")[2], "The", candidates=[STORY * 2], audio=medium("whisper", 0))
