"""What calamine doesn't tell of a workbook: how far each sheet reaches, and which cells hold errors or have formats."""

import html
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from xml.etree import ElementTree

from logprobe.core.errors import LogprobeError
from logprobe.io import limits

_CELL = rb"<(?:\w+:)?c\s"
_ADDRESS = rb"""[^>]*?\br=["']([A-Za-z]{1,9})(\d{1,18})["']"""
_FILLED = re.compile(_CELL + _ADDRESS + rb"[^>]*+(?<!/)>(?!</)")
_ERROR = re.compile(_CELL + rb"""(?=[^>]*\bt=["']e["'])""" + _ADDRESS + rb"[^>]*>(?:[^#]*?>(#[^<]*)<)?")
_UNCOMPUTED = re.compile(_CELL + rb'(?![^>]*\bt="str")' + _ADDRESS + rb"[^>]*><f>([^<]*)</f>(?:<v ?/>|<v></v>)?</c>")
_SHARED = re.compile(rb't="s"[^>]*><(?:\w+:)?v>(\d{1,9})<')
_STYLED_NUMBER = re.compile(_CELL + rb'(?![^>]*\bt="[^n])(?=[^>]*\bs="(\d+)")' + _ADDRESS + rb"[^>]*+(?<!/)>(?!</)")
_PLAIN_FORMATS = ("0", "1", "49")  # General, whole numbers and Text


@dataclass
class Survey:
    errors: dict[tuple[int, int], str] = field(default_factory=dict)  # what Excel shows, by row and column from 0
    n_filled: int = 0
    last_row: int = 0
    last_column: bytes = b""


def errors_in(archive: zipfile.ZipFile, sheet: str, name: str) -> dict[tuple[int, int], str]:
    """calamine reads those cells as empty. It also allocates all that a sheet spans, so a stray cell is refused."""
    survey = Survey()
    for xml in _rows_of(archive, sheet):
        _add(survey, xml)
    _check_shared_strings(archive, sheet, name, survey.n_filled)
    if limits.is_too_sparse(survey.last_row * _number(survey.last_column), survey.n_filled):
        raise LogprobeError(
            f"The sheet {sheet!r} of {name} reaches to cell {survey.last_column.decode()}{survey.last_row}, and the "
            f"limit is {limits.MAX_EMPTY_CELLS:,} empty cells. Delete the stray cells, or save the sheet as CSV."
        )
    return survey.errors


def formatted_numbers(archive: zipfile.ZipFile, sheet: str) -> Iterator[tuple[int, int]]:
    """Yield the row and column, from 0, of each number that is shown in a format, such as 50% for 0.5."""
    if "xl/styles.xml" not in archive.namelist():
        return
    styles = ElementTree.fromstring(archive.read("xl/styles.xml")).iterfind("{*}cellXfs/{*}xf")
    formats = {b"%d" % i for i, style in enumerate(styles) if style.get("numFmtId", "0") not in _PLAIN_FORMATS}
    for xml in _rows_of(archive, sheet) if formats else ():
        for style, column, row in _STYLED_NUMBER.findall(xml):
            if style in formats:
                yield int(row) - 1, _number(column) - 1


def _check_shared_strings(archive: zipfile.ZipFile, sheet: str, name: str, n_cells: int) -> None:
    """A string is stored once, and unpacked for each cell that has it."""
    if "xl/sharedStrings.xml" not in archive.namelist():
        return
    sizes = dict(enumerate(map(len, archive.read("xl/sharedStrings.xml").split(b"si>")[1::2])))
    if max(sizes.values(), default=0) * n_cells > limits.MAX_UNPACKED_BYTES:
        uses = (int(number) for xml in _rows_of(archive, sheet) for number in _SHARED.findall(xml))
        limits.check_unpacked(name, sum(sizes.get(number, 0) for number in uses))


def _add(survey: Survey, xml: bytes) -> None:
    errors = _ERROR.findall(xml) if b'"e"' in xml or b"'e'" in xml else []
    if cells := _FILLED.findall(xml) + [(column, row) for column, row, _ in errors]:
        columns, rows = zip(*cells, strict=True)
        survey.n_filled += len(cells)
        survey.last_row = max(survey.last_row, *map(int, set(rows)))
        survey.last_column = max({survey.last_column, *columns}, key=_number)
    for column, row, error in errors:
        survey.errors[int(row) - 1, _number(column) - 1] = error.decode() or "#VALUE!"
    if b"<f>" in xml:  # a program that writes formulas leaves them for Excel to compute
        for column, row, formula in _UNCOMPUTED.findall(xml):
            survey.errors[int(row) - 1, _number(column) - 1] = "=" + html.unescape(formula.decode(errors="replace"))


def _rows_of(archive: zipfile.ZipFile, sheet: str) -> Iterator[bytes]:
    """The sheet's XML, some whole rows at a time. Other formats that calamine opens have none."""
    if "xl/workbook.xml" not in archive.namelist():
        return
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    own = next(each for each in sheets if each.get("name") == sheet)
    link = next(value for key, value in own.items() if key.endswith("}id"))
    target = next(each.attrib["Target"] for each in links if each.get("Id") == link)
    members = {member.lower(): member for member in archive.namelist()}
    held = bytearray()
    with archive.open(members["xl/" + target.lower().lstrip("/").removeprefix("xl/")]) as file:
        for chunk in iter(partial(file.read, 1 << 20), b""):
            end = chunk.rfind(b"row>") + 1
            if end:
                yield bytes(held) + chunk[:end]
                held.clear()
            held += chunk[end:]
    yield bytes(held)


def _number(column: bytes) -> int:
    """A is 1, and AA is 27."""
    return sum((letter % 32) * 26**i for i, letter in enumerate(reversed(column)))
