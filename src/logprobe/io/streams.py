"""A source's bytes, unpacked and cut into chunks or lines. Its content tells the compression and the encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import filetype
from filetype.types import archive

from logprobe.core.errors import LogprobeError, first_line
from logprobe.io import limits
from logprobe.io.options import ReadOptions
from logprobe.io.record import CHECK_THE_FILE, Damage, Fault, Layout, Record, Records, too_long
from logprobe.io.sources import CHUNK_BYTES, Copy, Source, open_source

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)  # what unpacking can raise

_COMPRESSIONS = {archive.Gz(): "gzip", archive.Bz2(): "bz2", archive.Xz(): "xz", archive.Zstd(): "zstd"}
_WIDEST_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # `zstd --long=31` writes it
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zstd": partial(zstd.ZstdDecompressor, options=_WIDEST_WINDOW),
}

# Among all the encodings that chardet knows, a short file is often taken for a rare one.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "mac-roman"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("iso8859-2", "koi8-r", "cp866", "euc-jp", "cp932", "gb18030", "cp949", "big5hkscs"),
)
_TIE = 0.85  # cp1252 is far more common than its rivals, so it wins with this share of the best confidence
_OTHER_ALPHABETS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "koi8-r", "cp866")
_ASCII = bytes(range(0x80))


class DamagedStream(Exception):
    """The rest of a stream can't be read."""

    @property
    def fault(self) -> Fault:
        return Damage(str(self), CHECK_THE_FILE)


def is_seekable(layout: Layout) -> bool:
    """Say whether reading can begin in the middle. Otherwise all that lies before must be unpacked too."""
    is_in_lines = (
        layout.format in ("text", "csv", "jsonl", "fasta") and line_encoding(layout.encoding) == layout.encoding
    )
    return layout.compression is None and (is_in_lines or layout.format == "parquet")


def stored_layout(source: Source) -> Layout:
    """Return a layout under which the chunks are the file's unpacked bytes, whatever they are."""
    with open_source(source) as file:
        return Layout("text", _detect_compression(file.read(CHUNK_BYTES)))


def read_chunks(source: Source, layout: Layout) -> Iterator[bytes]:
    """Yield the unpacked bytes from the layout's offset on, in the encoding of its lines."""
    with open_source(source) as file:
        skip = layout.offset
        if is_seekable(layout):
            skip -= file.seek(layout.offset)
        chunks = _decompress(file, layout.compression)
        if line_encoding(layout.encoding) != layout.encoding:
            chunks = _to_utf8(chunks, layout.encoding)
        try:
            for chunk in chunks:
                if skip < len(chunk):
                    yield chunk[skip:]
                skip = max(0, skip - len(chunk))
        except (*_DAMAGE, UnicodeError) as error:
            kind = layout.encoding if isinstance(error, UnicodeError) else layout.compression
            why = f"the {kind} stream is cut off or damaged, and the rest can't be read ({first_line(error)})"
            raise DamagedStream(why) from error


def read_head(source: Source, layout: Layout, size: int) -> bytes:
    """Return the first bytes from the layout's offset on. Damage to the stream only ends them early."""
    head = bytearray()
    with suppress(DamagedStream):
        for chunk in read_chunks(source, layout):
            head += chunk
            if len(head) >= size:
                break
    return bytes(head[:size])


def skip_to(source: Source, layout: Layout, is_wanted: Callable[[bytes], bool]) -> Layout | None:
    """Move the layout to the start of the line in which the first wanted chunk begins. Return None if there is none."""
    start = offset = layout.offset
    with suppress(DamagedStream):
        for chunk in read_chunks(source, layout):
            if is_wanted(chunk):
                return replace(layout, offset=start)
            if (end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))) >= 0:
                start = offset + end + 1
            offset += len(chunk)
    return None


def read_all(source: Source, layout: Layout, counts_lines: bool = False) -> bytes:
    """Return all unpacked bytes, unless they are over the limit. It may raise DamagedStream."""
    held = io.BytesIO()
    n_lines = 0
    for chunk in read_chunks(source, layout):
        held.write(chunk)
        if counts_lines:
            n_lines += chunk.count(b"\n") or chunk.count(b"\r")
        limits.check_unpacked(source.name, held.tell(), n_lines)
    return held.getvalue()


def hold_if_small(source: Source) -> Source:
    """Return a small file in memory, since finding its layout takes several readings."""
    if source.size >= CHUNK_BYTES or isinstance(source, Copy):
        return source
    with open_source(source) as file:
        return Copy(source.name, source.url, source.size, source.stamp, io.BytesIO(file.read()))


def unpack_whole(source: Source) -> Source:
    """Return a source that is cheap to read several times: in memory if it is small or compressed, and unpacked."""
    source = hold_if_small(source)
    layout = stored_layout(source)
    if layout.compression is None:
        return source
    try:
        data = read_all(source, layout, counts_lines=True)
    except DamagedStream as damage:
        wording = "Can't read {file}: {why}. " + CHECK_THE_FILE
        raise LogprobeError(wording, kind="damaged file", file=source.name, why=str(damage)) from damage
    return Copy(source.name, source.url, len(data), source.stamp, io.BytesIO(data))


def read_lines(source: Source, layout: Layout, options: ReadOptions) -> Records:
    return split_lines(read_chunks(source, layout), layout, options.max_bytes)


def split_lines(chunks: Iterable[bytes], layout: Layout, max_bytes: int | None) -> Records:
    """Yield a record for each line, and never hold more of one than the limit.

    The unreadable end of a stream is one last record, with whatever there is of its line.
    """
    limit = max_bytes or limits.MAX_LINE_BYTES
    offset = layout.offset
    line = layout.line
    begun: list[bytes] = []  # the parts of a line that has not ended yet
    n_begun = 0
    try:
        for chunk in _keep_line_ends_whole(chunks):
            *ended, rest = _cut_lines(chunk, layout.newline)
            for raw in ended:
                size = len(raw)
                if begun:
                    raw = b"".join([*begun, raw])
                    size += n_begun
                    begun.clear()
                    n_begun = 0
                yield Record(offset, line, size, raw, _long_line(size, max_bytes) if size > limit else None)
                offset += size
                line += 1
            if n_begun <= limit:
                begun.append(rest)
            n_begun += len(rest)
    except DamagedStream as damage:
        yield Record(offset, line, n_begun, b"".join(begun), damage.fault)
    else:
        if n_begun:
            yield Record(offset, line, n_begun, b"".join(begun), _long_line(n_begun, max_bytes))


def _long_line(size: int, max_bytes: int | None) -> Fault | None:
    if max_bytes is None and size > limits.MAX_LINE_BYTES:
        reason = f"the line is over the limit of {limits.MAX_LINE_BYTES / 1e6:,.0f} MB"
        return Fault(reason, "Break it up, or write JSON with a record on each line.")
    return too_long(size, max_bytes)


def _cut_lines(chunk: bytes, newline: str | None) -> list[bytes]:
    """Return the lines that end in a chunk, and then the rest of it."""
    if newline == "\r":
        return re.split(b"(?<=\r)", chunk)
    lines = io.BytesIO(chunk).readlines() if newline else chunk.splitlines(keepends=True)
    is_open = chunk and chunk[-1] not in (newline or "\r\n").encode()
    return lines if is_open else [*lines, b""]


def _keep_line_ends_whole(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Hold back a CR at a chunk's end, for the LF that may follow."""
    held = b""
    for chunk in chunks:
        joined = held + chunk
        held = b"\r" * joined.endswith(b"\r")
        yield joined.removesuffix(held)
    yield held


def _detect_compression(head: bytes) -> str | None:
    name = _COMPRESSIONS.get(filetype.match(head, _COMPRESSIONS))
    is_text = name == "bz2" and not head[3:4].isdigit()  # which begins with the letters BZh
    return None if is_text else name


def _decompress(file: BinaryIO, compression: str | None) -> Iterator[bytes]:
    if compression in _DECOMPRESSORS:
        return filter(None, _decompress_streams(file, _DECOMPRESSORS[compression]))
    read = gzip.GzipFile(fileobj=file).read1 if compression else file.read
    return iter(partial(read, CHUNK_BYTES), b"")


def compressing(file: BinaryIO, compression: str | None) -> Any:
    """Return a stream for a `with` block, which compresses what is written to it."""
    match compression:
        case "gzip":
            return gzip.GzipFile("", "wb", 6, file, mtime=0)
        case "bz2":
            return bz2.BZ2File(file, "wb")
        case "xz":
            return lzma.LZMAFile(file, "wb")
        case "zstd":
            return zstd.ZstdFile(file, "wb", options={zstd.CompressionParameter.checksum_flag: 1})
    return nullcontext(file)


def _decompress_streams(file: BinaryIO, new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Unpack every stream of a file.

    BZ2File, LZMAFile and ZstdFile take padding or a damaged later stream for the file's end, and say nothing.
    """
    decompressor = None
    for data in iter(partial(file.read, io.DEFAULT_BUFFER_SIZE), b""):
        while decompressor or (data := data.lstrip(b"\0")):
            decompressor = decompressor or new_decompressor()
            yield decompressor.decompress(data, CHUNK_BYTES)
            data = b""
            if decompressor.eof:
                data = decompressor.unused_data
                decompressor = None
            elif decompressor.needs_input:
                break
    if decompressor:
        raise EOFError("it ends before the stream's end marker")


def detect_encoding(sample: bytes) -> str:
    """Return chardet's answer. A file that it can't place is read as UTF-8, and its bad lines are faults."""
    import chardet  # which files of plain ASCII don't wait for

    # A word of another alphabet is a run of high bytes. Lone ones are accents, as in "il va à Paris".
    has_words = re.search(rb"[\x80-\xff]{3}|(?<![A-Za-z])[\x80-\xff]{2}(?![A-Za-z])", sample)
    possible = [name for name in _ENCODINGS if has_words or name not in _OTHER_ALPHABETS]
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=possible)
    least = _TIE * guesses[0]["confidence"]
    close = [codecs.lookup(each["encoding"] or "utf-8").name for each in guesses if each["confidence"] >= least]
    best = "cp1252" if "cp1252" in close and not close[0].startswith("utf") else close[0]
    return "utf-8" if best in ("ascii", "utf-8-sig") or _is_mojibake(sample, best) else best


def _is_mojibake(octets: bytes, encoding: str) -> bool:
    """Say whether bytes that are read in a legacy encoding are UTF-8 for the most part, as those of "cafÃ©" are."""
    if encoding.startswith("utf"):
        return False
    n_valid = len(octets.decode(errors="ignore").encode().translate(None, _ASCII))
    return n_valid > 0.6 * len(octets.translate(None, _ASCII))


def with_byte_order(encoding: str, head: bytes) -> str:
    """Turn utf-16 into utf-16-le or utf-16-be. Those keep a byte-order mark as a character, so a copy gets it too."""
    if encoding not in ("utf-16", "utf-32"):
        return encoding
    is_big_endian = head.startswith("\ufeff".encode(f"{encoding}-be"))
    return f"{encoding}-be" if is_big_endian else f"{encoding}-le"


def line_encoding(encoding: str) -> str:
    """Return the encoding in which a file's lines are held: UTF-8, if its own line feed is not the byte of ASCII."""
    return encoding if '\r\n",'.encode(encoding) == b'\r\n",' else "utf-8"


def _to_utf8(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Encode chunks again as UTF-8. Half of a surrogate pair gets through, and spoils only its own line."""
    return (text.encode(errors="surrogatepass") for text in codecs.iterdecode(chunks, encoding, "surrogatepass"))


def decoding_fault(error: UnicodeDecodeError, encoding: str) -> Fault:
    byte = error.start - error.object.rfind(b"\n", 0, error.start)
    return Fault(
        f"not valid {encoding.upper()} at byte {byte:,} of the line",
        "Save the file as UTF-8, or name its encoding, such as encoding=cp1251, gb18030 or shift_jis.",
    )
