"""The prediction formulas of SyntaxGym, such as "(6;%match%) < (6;%mismatch%)". They are parsed, never executed."""

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from logprobe.io import limits

_TOKEN = re.compile(
    r"\s*(?:\(\s*(?P<region>\d{1,9}|\*)\s*;\s*%(?P<condition>[^%]+)%\s*\)"
    r"|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)|(?P<sign>[-+<>=&|()\[\]]))"
)
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "&": operator.and_,
    "|": operator.or_,
    "<": operator.lt,
    ">": operator.gt,
    "=": partial(np.isclose, rtol=1e-5, atol=1e-3),
    "+": operator.add,
    "-": operator.sub,
}
# The signs from the loosest to the tightest, whether they take claims or numbers, and whether they give a claim.
_LEVELS = (("&|", True, True), ("<>=", False, True), ("+-", False, False))
_PARTNER = {"[": "]", "(": ")"}


class BadFormula(Exception):
    """A formula can't be parsed. The message says what is wrong, and lacks only its subject."""


class Region(NamedTuple):
    number: int | None  # None for the whole sentence
    condition: str


Step = Region | float | str  # a value, or the sign that combines the two before it


@dataclass(frozen=True)
class Formula:
    typed: str
    steps: tuple[Step, ...]

    @classmethod
    def parse(cls, typed: str) -> "Formula":
        parser = _Parser(list(_tokenize(typed)))
        is_claim = parser.expression(0)
        if parser.ahead:
            raise BadFormula("goes on after its end, or closes a bracket that is not open")
        if not is_claim:
            raise BadFormula("compares nothing")
        return cls(typed, tuple(parser.steps))

    @property
    def regions(self) -> list[Region]:
        return list(dict.fromkeys(step for step in self.steps if isinstance(step, Region)))

    def holds(self, surprisal: Callable[[Region], Any]) -> Any:
        """Say whether the formula is true. `surprisal` may give an array, with a value for each item."""
        stack: list[Any] = []
        for step in self.steps:
            if isinstance(step, str):
                right = stack.pop()
                stack.append(_OPERATIONS[step](stack.pop(), right))
            elif isinstance(step, Region):
                stack.append(surprisal(step))
            else:
                stack.append(step)
        return stack.pop()


@dataclass(frozen=True)
class Suite:
    name: str
    metric: str  # of a region's tokens: their "sum" or their "mean"
    formulas: tuple[Formula, ...]


def _tokenize(typed: str) -> Iterator[Step]:
    if len(typed) > limits.MAX_FORMULA_CHARACTERS:
        raise BadFormula(f"is longer than the limit of {limits.MAX_FORMULA_CHARACTERS:,} characters")
    at = 0
    while at < len(typed.rstrip()):
        found = _TOKEN.match(typed, at)
        if found is None:
            raise BadFormula(f"can't be read from {typed[at:].strip()[:20]!r} on")
        at = found.end()
        if found["region"] == "*":
            yield Region(None, found["condition"])
        elif found["region"]:
            yield Region(int(found["region"]), found["condition"])
        else:
            yield found["sign"] or float(found["number"])


class _Parser:
    """A parser that fills `steps` in postfix order. A method returns True if it has read a claim, and not a number."""

    def __init__(self, tokens: list[Step]) -> None:
        self.ahead = tokens[::-1]
        self.steps: list[Step] = []

    def expression(self, depth: int, level: int = 0) -> bool:
        """Read the signs of one level of precedence from the left, with the tighter levels between them."""
        if level == len(_LEVELS):
            return self._value(depth)
        signs, takes_claims, gives_claim = _LEVELS[level]
        is_claim = self.expression(depth, level + 1)
        while sign := self._take(signs):
            if {is_claim, self.expression(depth, level + 1)} != {takes_claims}:
                found, wanted = ("a number", "a comparison") if takes_claims else ("a comparison", "a number")
                raise BadFormula(f"has {found} beside {sign}, where {wanted} belongs")
            self.steps.append(sign)
            is_claim = gives_claim
        return is_claim

    def _value(self, depth: int) -> bool:
        if depth > limits.MAX_FORMULA_DEPTH:
            raise BadFormula(f"is nested deeper than the limit of {limits.MAX_FORMULA_DEPTH} levels")
        if bracket := self._take("[("):
            is_claim = self.expression(depth + 1)
            if not self._take(_PARTNER[bracket]):
                raise BadFormula(f"lacks a closing {_PARTNER[bracket]}")
            return is_claim
        if sign := self._take("+-"):
            self.steps.append(0.0)
            if self._value(depth + 1):
                raise BadFormula(f"has a comparison after {sign}, where a number belongs")
            self.steps.append(sign)
        elif self.ahead and not isinstance(self.ahead[-1], str):
            self.steps.append(self.ahead.pop())
        else:
            raise BadFormula("lacks a region or a number")
        return False

    def _take(self, signs: str) -> str | None:
        if self.ahead and isinstance(sign := self.ahead[-1], str) and sign in signs:
            self.ahead.pop()
            return sign
        return None
