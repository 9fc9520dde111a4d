"""The sweep's output: a line for each model type, and a Markdown table of counts."""

from collections import Counter

from models import GROUPS, Case
from verdicts import CRASHED, NOT_BUILT, PRECISIONS, REFUSED, RIGHT, WRONG, Verdict

_WORDS = (RIGHT, REFUSED, WRONG, CRASHED, NOT_BUILT)


def line(case: Case, verdicts: list[Verdict], seconds: float) -> str:
    words = " ".join(f"{verdict.word:9}" for verdict in verdicts)
    details = dict.fromkeys(verdict.detail for verdict in verdicts)  # once, if the precisions agree
    return f"{case.group:15} {case.model_type:26} {words} {seconds:4.1f} s  {' | bfloat16: '.join(details)}"


def table(results: dict[Case, list[Verdict]]) -> str:
    rows: list[list[object]] = [["models", "precision", "types", *(word.lower() for word in _WORDS)]]
    rows.append(["---"] * len(rows[0]))
    for group in GROUPS:
        own = [verdicts for case, verdicts in results.items() if case.group == group]
        if not own:
            continue
        for i, precision in enumerate(PRECISIONS):
            counts = Counter(verdicts[i].word for verdicts in own)
            rows.append([group, precision, len(own), *(counts[word] for word in _WORDS)])
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
