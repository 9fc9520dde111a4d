"""An image or a recording is the same however it is stored or given, and a bad one is refused with its place."""

import base64
import io
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from tiny_media import picture, sound

import logprobe as lp
from logprobe.inputs.documents import make_documents
from logprobe.inputs.media import GivenMedia

CLEAN = picture(0)


def media_of(texts="tea", **given):
    return [each for own in make_documents(texts, None, None, media=GivenMedia(**given)).media for each in own]


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def recorded(samples, rate=16_000, format="WAV", **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=format, **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(CLEAN.rotate(90, expand=True), exif=exif)


@pytest.mark.parametrize(
    "given",
    [
        encoded(CLEAN),
        io.BytesIO(encoded(CLEAN, "BMP")),
        turned(),
        Image.open(io.BytesIO(turned())),
        encoded(CLEAN.convert("CMYK"), "TIFF"),
        CLEAN.convert("RGBA"),
        np.asarray(CLEAN),
        np.asarray(CLEAN) / 255,
        torch.tensor(np.asarray(CLEAN)).permute(2, 0, 1),
        {"bytes": encoded(CLEAN), "path": "gone.png"},
        "data:image/png;base64," + base64.b64encode(encoded(CLEAN)).decode(),
    ],
    ids=lambda given: type(given).__name__,
)
def test_an_image_in_any_form_has_the_same_pixels(given):
    assert_array_equal(media_of(image=given)[0].picture(), CLEAN)


def test_transparency_is_white_and_other_depths_keep_their_shades():
    palette = CLEAN.quantize(16)
    gray = np.asarray(CLEAN.convert("L"))
    hidden = np.where((np.asarray(palette) == 3)[..., None], 255, palette.convert("RGB"))
    cases = [
        (encoded(palette), palette.convert("RGB")),
        (encoded(palette, transparency=3), hidden),
        (encoded(Image.new("LA", (5, 4), (0, 0))), np.full((4, 5, 3), 255)),
        (encoded(Image.fromarray(gray.astype(np.uint16) * 257)), np.stack([gray] * 3, 2)),
    ]
    for given, wanted in cases:
        assert_array_equal(media_of(image=given)[0].picture(), wanted)


@pytest.mark.parametrize(
    "given",
    [
        recorded(sound(0)),
        recorded(sound(0, rate=44_100), 44_100, "FLAC"),
        recorded(np.stack([sound(0, rate=8000) + 0.2, sound(0, rate=8000) - 0.2], 1), 8000),
        (np.stack([sound(0)] * 2), 16_000),
        (48_000, (sound(0, rate=48_000) * 2**15).astype(np.int16)),
        {"array": sound(0).tolist(), "sampling_rate": 16_000},
        {"bytes": recorded(np.concatenate([sound(1), sound(0), sound(2)])), "start": 1, "end": 2},
    ],
    ids=lambda given: type(given).__name__,
)
def test_a_recording_in_any_form_has_the_same_samples(given):
    assert_allclose(media_of(audio=given)[0].samples(16_000)[100:-100], sound(0)[100:-100], atol=5e-3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "WAV", "AIFF", "FLAC", "OGG", "MP3"])
def test_a_whole_file_is_taken_and_a_cut_one_refused(format):
    is_image = format in ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP")
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, 80_000)
    kind, whole = ("image", encoded(CLEAN, format)) if is_image else ("audio", recorded(noise, format=format))
    assert len(media_of(**{kind: whole})) == 1
    with pytest.raises(lp.LogprobeError, match=r"cut off|can't be read") as refusal:
        media_of(["a", "b"], **{kind: [whole, whole[: len(whole) * 4 // 5]]})
    assert refusal.value.place.number == 1


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"image": b"%!PS-Adobe-3.0"}, "format is unknown"),
        ({"image": b"P5 10000 9000 255 "}, "80,000,000 pixels"),
        ({"image": b"P5 90000 90000 255 "}, "80,000,000 pixels"),
        ({"image": np.full((4, 4), 200.0)}, "floats from 0 to 1"),
        ({"image": "/"}, "is no file"),
        ({"image": 7}, "can't be read"),
        ({"image": [None]}, "has no image"),
        ({"audio": b""}, "can't be read"),
        ({"audio": sound(0)}, "rate"),
        ({"audio": (sound(0) * 2**15, 16_000)}, "from -1 to 1"),
        ({"audio": (np.zeros(601_000), 1000)}, "takes 600"),
        ({"audio": (np.array([0, np.nan]), 16_000)}, "no numbers"),
        ({"audio": {"bytes": recorded(sound(0)), "start": 200, "end": 900}}, "no part from 200 to 900"),
    ],
)
def test_a_bad_one_is_refused(given, words):
    with pytest.raises(lp.LogprobeError, match=words):
        media_of(**given)


def test_paths_start_from_each_tables_folder_and_a_missing_one_names_its_line(tmp_path):
    for seed, name in enumerate("ab"):
        (tmp_path / name / "in").mkdir(parents=True)
        picture(seed).save(tmp_path / name / "in/x.png")
        (tmp_path / name / "t.csv").write_text("photo,caption\nin/x.png,the sea\n in\\x.png ,tea\n")
    media = media_of(lp.read([tmp_path / "a/t.csv", tmp_path / "b/t.csv"], image_column="photo"))
    assert media[0] is media[1]
    assert_array_equal(media[3].picture(), picture(1))
    (tmp_path / "a/t.csv").write_text("photo,caption\nin/x.png,the sea\nin/y.png,tea\n")
    with pytest.raises(lp.LogprobeError, match=r"line 3 of .*t\.csv: the image in/y\.png is no file"):
        lp.score("no model is loaded", lp.read(tmp_path / "a/t.csv", image_column="photo"))


def test_start_and_end_give_a_rows_part_and_a_groups(tmp_path):
    soundfile.write(tmp_path / "a.wav", sound(0, 5), 16_000, "FLOAT")
    (tmp_path / "t.csv").write_text("item,file,word,Start,End\n1,a.wav,the,0.5,1\n1,a.wav,sea,1,2\n2,a.wav,tea,3,\n")
    read = partial(lp.read, tmp_path / "t.csv", column="word", audio_column="file", as_typed=True)
    assert [each.seconds for each in media_of(read())] == [0.5, 1, 2]
    assert_array_equal(media_of(read(group="item"))[0].samples(16_000), sound(0, 5)[8000:32_000])


def test_a_data_sets_column_and_a_frames():
    rows = {"caption": ["the sea", "tea"], "image": [CLEAN, picture(1)]}
    for table in (datasets.Dataset.from_dict(rows), pd.DataFrame(rows)):
        assert_array_equal(media_of(lp.read(table, column="caption", image_column="image"))[1].picture(), picture(1))


def test_the_parts_of_messages_in_the_usual_layouts(seeing, tmp_path):
    CLEAN.save(tmp_path / "x.png")
    data = base64.b64encode(encoded(CLEAN)).decode()
    parts = [
        {"type": "image", "path": "x.png"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    ]

    def chat(content):
        return [{"role": "user", "content": content}, {"role": "assistant", "content": "tea"}]

    def scores(rows, **options):
        (tmp_path / "t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return lp.score(seeing, lp.read(tmp_path / "t.jsonl", **options)).texts.logprob

    asked = {"type": "text", "text": "What?"}
    wanted = lp.score(seeing, "tea", context="What?", image=CLEAN, eos=True).texts.logprob[0]
    assert_allclose(scores({"messages": chat([part, asked])} for part in parts), wanted, atol=1e-4)
    contents = ["What?", "<image>\nWhat?", [{"type": "image"}, asked]]
    beside = ({"messages": chat(content), "images": ["x.png"]} for content in contents)
    assert_allclose(scores(beside, image_column="images"), wanted, atol=1e-4)
    with pytest.raises(lp.LogprobeError, match="without a file"):
        scores([{"messages": chat(contents[2])}])


def test_whisper_takes_a_message_with_a_recording(hearing):
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(recorded(sound(0))).decode()}}
    chat = [{"role": "user", "content": [part]}, {"role": "assistant", "content": "tea"}]
    wanted = lp.score(hearing, "tea", audio=recorded(sound(0)), eos=True).tokens.logprob
    assert_allclose(lp.score(hearing, chat).tokens.logprob, wanted, atol=1e-4)


def test_an_address_in_data_is_fetched_only_if_allowed(tmp_path):
    CLEAN.save(tmp_path / "x.png")
    asked = []

    class Files(SimpleHTTPRequestHandler):
        def log_message(self, *line):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/x.png"
        table = pd.DataFrame({"text": ["tea"], "url": [url]})
        chat = [{"role": "user", "content": [{"type": "image", "url": url}]}, {"role": "assistant", "content": "a"}]
        for texts in (lp.read(table, image_column="url"), chat):
            with pytest.raises(lp.LogprobeError, match="fetch=True"):
                media_of(texts)
        assert asked == []
        assert_array_equal(media_of(lp.read(table, image_column="url", fetch=True))[0].picture(), CLEAN)
        assert_array_equal(media_of(image=url)[0].picture(), CLEAN)
        server.shutdown()


def test_a_verb_for_text_alone_drops_no_image(seeing, tmp_path):
    texts = lp.read(pd.DataFrame({"text": ["tea"], "image": [CLEAN]}), image_column="image")
    for verb in (partial(lp.generate, seeing, texts), partial(lp.train, texts, tmp_path / "out")):
        with pytest.raises(lp.LogprobeError, match="text alone"):
            verb()
