"""Images and recordings, decoded to what a person would see or hear. A `Media` holds its source, and no pixels."""

import hashlib
import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from logprobe.core.errors import LogprobeError, first_line, optional_module

Medium = Literal["image", "audio"]
Samples = NDArray[np.float32]
Span = tuple[float | None, float | None]  # the seconds at which a part of a recording starts and ends

NOUNS = {"image": "image", "audio": "recording"}
MOST_PIXELS = 80_000_000
MOST_SECONDS = 600

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # for some others Pillow runs a program
_RATES = range(1000, 768_001)
_LATE_END = 0.05  # seconds by which a rounded end may lie past that of the recording
_PREVIEW_SIDE, _PREVIEW_RATE = 512, 16_000
# libsndfile reads a file that was cut off as far as it goes, and tells only its log.
_SHORT_CHUNK = re.compile(r"(?m)^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)")
_NO_LAST_PAGE = re.compile("(?i)lacks an end-of-stream|ended unexpectedly")
_OPEN_ENDED = 0x7F00_0000  # a program that writes to a pipe declares a size of 2 or 4 GB


class BadMedia(Exception):
    """The message goes on from the file's name, as in "is cut off. Fetch it again."."""


@dataclass(eq=False)
class Media:
    """An image or a recording that has been decoded once, and is decoded again whenever it is needed."""

    kind: Medium
    source: Any  # a path, a file's bytes, an image, or an array with its rate. None is a white image, or silence.
    name: str | None = None
    span: Span = (None, None)
    digest: str = ""  # of the pixels or the samples
    size: tuple[int, int] = (0, 0)  # the width and the height, or the number of samples and their rate
    language: str | None = None  # as the user gave it, or else as the first model that heard it has found

    @classmethod
    def open(cls, kind: Medium, source: Any, name: str | None = None, span: Span = (None, None)) -> "Media":
        """Decode all of it, or raise `BadMedia`."""
        if kind == "image":
            picture = _decode_image(source)
            content, size = picture.tobytes(), picture.size
        else:
            samples, rate = _decode_sound(source, span)
            content, size = samples.tobytes(), (len(samples), rate)
        digest = hashlib.sha256(repr(size).encode())
        digest.update(content)
        return cls(kind, source, name, span, digest.hexdigest()[:32], size)

    @property
    def seconds(self) -> float:
        return self.size[0] / self.size[1] if self.size[1] else 0.0

    def picture(self) -> Any:
        """Return the image, upright and in RGB."""
        with self._reading_again():
            return _decode_image(np.full((224, 224), 255) if self.source is None else self.source)

    def samples(self, rate: int) -> Samples:
        """Return the recording in one channel, at this many samples a second."""
        if self.source is None:
            return np.zeros(rate, np.float32)
        with self._reading_again():
            samples, own_rate = _decode_sound(self.source, self.span)
        if own_rate == rate:
            return samples
        from scipy.signal import resample_poly  # which takes a second to import

        return np.asarray(resample_poly(samples, rate, own_rate), np.float32)

    def preview(self) -> bytes:
        """Return a small file for a page: a JPEG or a FLAC."""
        file = io.BytesIO()
        if self.kind == "image":
            picture = self.picture()
            picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
            picture.info = {}  # a photograph's own comments stay with its owner
            picture.save(file, "JPEG", quality=80)
        else:
            _soundfile().write(file, self.samples(_PREVIEW_RATE).clip(-1, 1), _PREVIEW_RATE, format="FLAC")
        return file.getvalue()

    @contextmanager
    def _reading_again(self) -> Iterator[None]:
        try:
            yield
        except BadMedia as why:
            wording = "{name} has changed since it was checked, and now {why}"
            raise LogprobeError(wording, kind="input changed", name=self.name, why=why) from None


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except (BadMedia, LogprobeError):
        raise
    except Exception as error:  # the decoders raise every type
        why = getattr(error, "error_string", None) or getattr(error, "strerror", None) or first_line(error)
        why = "its format is unknown" if "cannot identify" in why else why.rstrip(".")
        raise BadMedia(f"can't be read ({why}). Give a whole {what}.") from None


def _as_file(source: str | bytes) -> Any:
    return io.BytesIO(source) if isinstance(source, bytes) else source


# Images


def _decode_image(source: Any) -> Any:
    images = optional_module("PIL.Image", "media", "An image")
    from PIL import ImageOps

    too_large = BadMedia(f"has more than the {MOST_PIXELS:,} pixels that logprobe takes. Scale it down.")
    with _explaining("JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file"):
        if isinstance(source, np.ndarray):
            source = images.fromarray(_as_pixels(source))
        images.init()
        try:
            is_open = isinstance(source, images.Image)
            image = source if is_open else images.open(_as_file(source), formats=list(images.OPEN.keys() & _FORMATS))
        except (images.DecompressionBombError, images.DecompressionBombWarning):
            raise too_large from None
        if image.width * image.height > MOST_PIXELS:
            raise too_large
        if not image.width * image.height:
            raise BadMedia("has no pixels. Give another.")
        image.load()
        return _as_rgb(images, ImageOps.exif_transpose(image))


def _as_pixels(array: Any) -> Any:
    """Return an array as bytes [height, width, channels]. torch has the channels first, and floats from 0 to 1."""
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    white = 1 if array.dtype.kind in "fb" else 65535 if array.dtype.str[1:] == "u2" else 255
    if array.ndim not in (2, 3) or not 0 <= array.min() <= array.max() <= white:
        raise BadMedia("is no array of pixels. Give rows of integers from 0 to 255, or of floats from 0 to 1.")
    return array if array.dtype == np.uint8 else np.round(array * (255 / white)).astype(np.uint8)


def _as_rgb(images: Any, image: Any) -> Any:
    """Return the colours as they show on white. Pillow's own conversion would clip 16 bits, and drop transparency."""
    if image.mode.startswith("I") or image.mode == "F":
        pixels = np.asarray(image)
        image = images.fromarray(_as_pixels(pixels.astype(np.uint16) if pixels.dtype.kind != "f" else pixels))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(Exception):  # without a usable profile, the plain formula must do
            from PIL import ImageCms

            image = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
    if image.has_transparency_data:
        image = images.alpha_composite(images.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


# Recordings


def _soundfile() -> Any:
    return optional_module("soundfile", "media", "A recording")


def _decode_sound(source: Any, span: Span) -> tuple[Samples, int]:
    """Return the mean of the channels within the span, and the rate."""
    with _explaining("WAV, FLAC, Ogg or MP3 file"):
        if isinstance(source, tuple):
            channels, rate = _as_channels(source[0]), int(source[1])
            channels = channels[slice(*_frames_of(span, len(channels), rate))]
        else:
            with _soundfile().SoundFile(_as_file(source)) as file:
                rate = file.samplerate
                chunks = [map(int, sizes) for sizes in _SHORT_CHUNK.findall(file.extra_info)]
                is_cut = any(found + 1 < declared < _OPEN_ENDED for declared, found in chunks)
                if is_cut or _NO_LAST_PAGE.search(file.extra_info):
                    raise BadMedia("is cut off. Fetch it again.")
                first, stop = _frames_of(span, file.frames, rate)
                file.seek(first)
                channels = file.read(stop - first, "float32", always_2d=True)
                if len(channels) < stop - first - _LATE_END * rate * (file.format == "MP3"):
                    raise BadMedia("is cut off. Fetch it again.")
        samples = channels.mean(1, dtype=np.float32)
    if not np.isfinite(samples).all():
        raise BadMedia("has samples that are no numbers. Correct them.")
    return samples, rate


def _as_channels(samples: Any) -> Any:
    """Return samples as floats [time, channels], whichever way round they lie."""
    array = np.asarray(samples)
    if array.dtype in (np.int16, np.int32):
        array = array / -float(np.iinfo(array.dtype).min)
    if array.dtype.kind != "f" or array.ndim not in (1, 2) or np.abs(array).max(initial=0) > 16:
        raise BadMedia("is no array of samples. Give floats from -1 to 1, or integers of 16 bits.")
    array = np.atleast_2d(array.astype(np.float32))
    return array.T if len(array) < array.shape[1] else array


def _frames_of(span: Span, n_frames: int, rate: int) -> tuple[int, int]:
    """Return the first frame of a span and the one after its last, and refuse what is past a limit."""
    if rate not in _RATES:
        raise BadMedia(f"has {rate:,} samples a second. Give one with {_RATES[0]:,} to {_RATES[-1]:,}.")
    if not n_frames:
        raise BadMedia("has no samples. Give another.")
    length = n_frames / rate
    start, end = span[0] or 0.0, length if span[1] is None else span[1]
    if not (math.isfinite(end) and 0 <= start <= min(end, length) - 1 / rate and end <= length + _LATE_END):
        raise BadMedia(f"lasts {length:,.2f} seconds, and has no part from {start:g} to {end:g}. Give seconds.")
    if end - start > MOST_SECONDS:
        raise BadMedia(
            f"lasts {end - start:,.0f} seconds, and logprobe takes {MOST_SECONDS}. Give the seconds of a part in "
            "columns called start and end. Whisper hears 30."
        )
    return round(start * rate), min(round(end * rate), n_frames)
