"""A test suite of SyntaxGym: a row for each region of each sentence, and the suite's predictions."""

import json
from pathlib import Path
from typing import Any

from logprobe.core.errors import LogprobeError, first_line
from logprobe.io.field.recognising import SYNTAXGYM
from logprobe.io.field.rows import Rows
from logprobe.io.formulas import BadFormula, Formula, Suite
from logprobe.io.table import Presets, Table

_RELATIONS = {"lessthan": "<", "greaterthan": ">", "equals": "="}  # in the predictions of the first suites
_KEYS = ("item_number", "condition_name")


def read(text: str, name: str) -> Table:
    rows = Rows(name, "item")
    try:
        document = json.loads(text)
        json.dumps(document, ensure_ascii=False).encode()  # which refuses half a character
        _add_regions(document, rows)
        suite = _suite(document, name)
    except KeyError as error:
        raise LogprobeError(f"{name} lacks the key {error}, which a suite of SyntaxGym has. Add it.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise LogprobeError(
            f"{name} can't be read as a suite of SyntaxGym ({first_line(error)}). Correct it."
        ) from None
    table = rows.table(Presets(SYNTAXGYM, "content", _KEYS, "region_number", suites=(suite,)), ("region_name",))
    _check_regions(suite, table)
    return table


def _add_regions(document: dict[str, Any], rows: Rows) -> None:
    names = document.get("region_meta") or {}
    seen = set()
    for place, item in enumerate(document["items"], 1):
        for condition in item["conditions"]:
            keys = (int(item["item_number"]), str(condition["condition_name"]))
            if keys in seen:
                raise rows.fault(place, f"item_number {keys[0]} has the condition {keys[1]!r} twice", "Rename one.")
            seen.add(keys)
            for region in condition["regions"]:
                number = int(region["region_number"])
                cells = {"region_number": number, "region_name": names.get(str(number)), "content": region["content"]}
                rows.add(place, dict(zip(_KEYS, keys, strict=True)) | cells)


def _suite(document: dict[str, Any], name: str) -> Suite:
    meta = document.get("meta") or {}
    metric = meta.get("metric") or "sum"
    if metric == "all" or (isinstance(metric, list) and "sum" in metric):
        metric = "sum"
    if metric not in ("sum", "mean"):
        raise LogprobeError(f"The metric of {name} is {metric!r}, and only 'sum' and 'mean' are known. Use one.")
    formulas = []
    for number, prediction in enumerate(document.get("predictions") or [], 1):
        try:
            formulas.append(Formula.parse(_typed(prediction)))
        except BadFormula as error:
            raise LogprobeError(f"Prediction {number} of {name} {error}. Write it like (6;%a%) < (6;%b%).") from None
    return Suite(str(meta.get("name") or Path(name).stem), metric, tuple(formulas))


def _typed(prediction: Any) -> str:
    if isinstance(prediction, str):
        return prediction
    if "relation" not in prediction:
        return str(prediction["formula"])
    left, right = (f"({prediction['region_number']};%{prediction[side]}%)" for side in ("l_operand", "r_operand"))
    return f"{left} {_RELATIONS.get(prediction['relation'], prediction['relation'])} {right}"


def _check_regions(suite: Suite, table: Table) -> None:
    """A slip in a formula would otherwise show only after the scoring."""
    frame = table.frame
    known = set(zip(frame.region_number, frame.condition_name, strict=True))
    known |= {(None, condition) for _, condition in known}
    for number, formula in enumerate(suite.formulas, 1):
        for region in (region for region in formula.regions if region not in known):
            raise LogprobeError(
                f"Prediction {number} of {table.name} names ({region.number or '*'};%{region.condition}%), but no item "
                "has that region and condition. Correct it."
            )
