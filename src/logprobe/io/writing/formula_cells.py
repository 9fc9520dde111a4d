"""Which cells of a csv file a spreadsheet would take for a formula, and which of those would call something."""

import re

_SIGNS = "=+@＝＋＠－-"
_FORMULA = re.compile(rf"(?![+-]?([\d.,]+|Inf)\Z)([\s\x00-\x1f\ufeff]*+[{_SIGNS}]|[\t\r])")  # but no signed number
_NAME = r"[^\W\d][\w.]*+"
_CALL = re.compile(rf"[^\w\s.]\s*+{_NAME}\(")  # a function comes after an operator
_LOOSE_CALL = re.compile(rf"(?<![\w.]){_NAME}\s*+\(")
_REACHES_OUT = re.compile(
    r"(?i)(?<![a-z])(hyperlink|webservice|import(data|feed|html|range|xml)|image|dde|rtd|call|exec|register(\.id)?)\s*+\("
)
_OTHER_FILE = re.compile(r"['\]]\w*+[!#][$\w]")  # as in 'file:///a.ods'#$Sheet.A1 and [a.xlsx]Sheet!A1
_DDE_ITEM = re.compile(r"\S!\S|['\"]\s*+!")  # after the bar of program|topic!item


def is_formula(cell: str) -> bool:
    """Say whether a spreadsheet would try to compute the cell, as it would `-ing`."""
    return _FORMULA.match(cell) is not None


def would_call(cell: str) -> bool:
    """Say whether the cell would call a function or a program, or read another file."""
    if not is_formula(cell) or (bare := re.sub(r"[\x00-\x08\x0e-\x1f\ufeff]", "", cell).strip())[:1] not in _SIGNS:
        return False
    # Some spreadsheets allow a space before the bracket. So does prose, in a list's item or a heading between = signs.
    is_loose = bare.startswith(("=", "＝")) and not bare.endswith("=")
    patterns = [_CALL, _REACHES_OUT, _OTHER_FILE, *[_LOOSE_CALL] * is_loose]
    return any(pattern.search(bare) for pattern in patterns) or _DDE_ITEM.search(bare.partition("|")[2]) is not None
