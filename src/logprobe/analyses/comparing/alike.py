"""Whether runs can be compared, what else differs between them, and what to call each."""

from typing import Any

from logprobe.core.errors import LogprobeError, warn
from logprobe.results.runs import require_whole
from logprobe.results.scores import Scores

# With the value that a run of the first release had, if it doesn't record one.
_CHANGE_SCORES = {"temperature": 1.0, "markers": False, "bias": None, "bias_scale": 1.0}
_CHANGE_LONG_TEXTS = {"window": None, "stride": None, "align": "start"}


def check_kinds(settings: list[dict[str, Any]]) -> None:
    kinds = {each["kind"]: each["model"] for each in settings}
    if (masked := kinds.pop("masked", None)) and kinds:
        raise LogprobeError(
            f"{masked} is masked, and its pseudo-likelihood can't be ranked against the true likelihood of "
            f"{next(iter(kinds.values()))}. Compare models of one kind, or use logprobe pairs."
        )


def check_comparable(settings: list[dict[str, Any]]) -> None:
    check_kinds(settings)
    for each in settings:
        require_whole(each, "A comparison")
    for name in ("method", "eos", "chat", "context_hash"):
        if len({each.get(name) for each in settings}) > 1:
            raise LogprobeError(f"The runs differ in {name.removesuffix('_hash')}. Score them alike.")
    starts: dict[str, str] = {}
    for each in settings:
        if (own := each.get("start_token")) and each["kind"] == "causal" and not each.get("chat"):
            first = starts.setdefault(each["fingerprint"]["vocabulary"], own)
            if own != first:
                raise LogprobeError(
                    f"The runs share a vocabulary, but one began each text with {first} and another with {own}. Give "
                    "a model in place of one of them, and it takes the other's start token."
                )


def check_texts(scores: list[Scores]) -> None:
    first = scores[0]
    for other in scores[1:]:
        if len(first.texts) != len(other.texts):
            problem = f"one has {len(first.texts):,} texts and another {len(other.texts):,}"
        elif (differs := first.texts.text != other.texts.text).any():
            problem = f"text {differs.idxmax()} differs"
            if first.settings.get("chat"):
                problem = f"their chat templates write conversation {differs.idxmax()} in other words"
        elif (
            len(first.words)
            and len(other.words)
            and not first.words[["start", "end"]].equals(other.words[["start", "end"]])
        ):
            problem = "they are cut into words differently"
        else:
            continue
        fix = "the same input and tokenizer" if first.settings.get("chat") else "the same input"
        raise LogprobeError(f"The runs can't be compared: {problem}. Score {fix} with each model.")


def note_settings(scores: list[Scores], any_saved: bool) -> None:
    """Live models keep their own windows, which matter only if some text has filled one."""
    settings = [each.settings for each in scores]
    usual: dict[str, Any] = dict(_CHANGE_SCORES)
    longest = max(each.tokens.context_length.fillna(0).to_numpy(int).max(initial=0) for each in scores)
    if any_saved or longest >= min(each["window"] for each in settings) - 1:
        usual |= _CHANGE_LONG_TEXTS
    values = {name: [each.get(name, default) for each in settings] for name, default in usual.items()}
    if any_saved:
        values["bos"] = [each["bos"] for each in settings]
    differences = [f"{name} ({', '.join(map(str, own))})" for name, own in values.items() if len(set(own)) > 1]
    if len({each.get("chat_template") for each in settings}) > 1:
        differences.append("their chat templates")
    if differences:
        warn(
            f"The runs differ in {' and in '.join(differences)}, so the difference is not the models' alone. "
            "Score them alike, unless that is what you are comparing."
        )
