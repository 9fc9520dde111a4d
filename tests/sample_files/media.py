"""The files of the page on images and recordings."""

import soundfile
import tiny_media


def write(folder):
    tiny_media.save("idefics3", folder / "HuggingFaceTB/SmolVLM-256M-Instruct")
    tiny_media.save("whisper", folder / "openai/whisper-tiny")
    for seed, name in enumerate(["hopper.jpg", "beach.jpg"]):
        tiny_media.picture(seed).save(folder / name)
    soundfile.write(folder / "speech.flac", tiny_media.sound(0), 16_000)
    (folder / "captions.csv").write_text("file,caption\nhopper.jpg,A woman.\nhopper.jpg,A dog.\n")
