"""The analyses' options, beyond those of `ScoringOptions`.

Each class checks all that needs neither a model nor an input, and its fields are keywords of its function.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import ValidationInfo, field_validator

from logprobe.core.errors import LogprobeError
from logprobe.core.options import Options, option

Criterion = Literal["logprob", "slor", "norm_lp", "pen_lp"]
AnswerForm = Literal["index", "number", "letter", "text", "column", "label", "flag"]

_NAMES = list[str] | None  # the command line takes columns by name, where Python also takes the values
_GROUP = "A column to report accuracy by. May be repeated."
_MOST_TOKENS = 1_000_000


def conflict(wording: str, name: str) -> LogprobeError:
    """Return the refusal of an option that lacks another, or can't go with it."""
    return LogprobeError(wording, kind="conflicting options", option=name)


class _WithContext(Options):
    """The options of a verb that scores after a context. Their flags belong to the verb's input."""

    context: Any = option(None, "What comes before the texts, and is not scored.", "Input", has_flag=False)
    joiner: str | None = option(None, "What goes between a context and its text.", "Input", has_flag=False)
    image: Any = option(None, "An image that comes before the context.", "Input", has_flag=False)
    audio: Any = option(None, "A recording that comes before the context.", "Input", has_flag=False)
    language: str | None = option(None, "The language of the recordings.", "Input", has_flag=False)

    @field_validator("context", "image", "audio", "group", "answer", "choices", mode="before", check_fields=False)
    @classmethod
    def _keep_items(cls, given: Any) -> Any:
        """These are read more than once."""
        return list(given) if isinstance(given, Iterator) else given


class PairOptions(_WithContext):
    """The options of `logprobe.pairs`."""

    group: Any = option(None, _GROUP, "Tables", flag_type=_NAMES)
    reference: Any = option(None, "A second model: compare by DPO's implicit reward.", "Model", flag_type=str | None)
    criterion: Criterion = option("logprob", "What to compare.", "Fair scores")
    unigrams: Any = option(
        None, "A corpus to count tokens in, for SLOR and NormLP.", "Fair scores", flag_type=str | None
    )

    def model_post_init(self, _: Any) -> None:
        if self.criterion in ("slor", "norm_lp") and self.unigrams is None:
            raise conflict(f"{self.criterion} needs word frequencies. Give unigrams from a corpus.", "unigrams")
        if self.reference is not None and self.criterion != "logprob":
            wording = f"With a reference the criterion is the reward. Leave out criterion={self.criterion}."
            raise conflict(wording, "criterion")


class ChoiceOptions(_WithContext):
    """The options of `logprobe.choose`."""

    answer: Any = option(
        None, "The column with the right choice, if its name doesn't show it.", "Questions", flag_type=str | None
    )
    answer_is: AnswerForm | None = option(None, "If that is ambiguous. An index counts from 0.", "Questions")
    group: Any = option(None, _GROUP, "Questions", flag_type=_NAMES)
    examples: Any = option(
        None, "A table like INPUT, whose questions are shown first.", "Questions", flag_type=str | None
    )
    shots: int | None = option(None, "How many examples to show. By default all.", "Questions", ge=0)
    blank: str | None = option(None, "The mark in the context where a choice goes, if it is not _.", "Questions")
    last_word: bool = option(False, "Test each text's last word, as in LAMBADA.", "Questions")
    pmi: bool = option(True, "Also score each choice alone, in a second pass.", "Questions", "--pmi/--no-pmi")
    letters: bool | None = option(None, "List the choices as A, B…, and score the letters. MMLU does.", "Questions")
    choices: Any = option(
        None, "The same for every text: bad,good. Repeat it for labels with commas.", "Classifying", flag_type=_NAMES
    )
    remove_prior: bool = option(False, "Subtract each label's mean score over all texts.", "Classifying")
    rotate: bool = option(False, "Average over the rotations of lettered choices.", "Classifying")
    fit_temperature: bool = option(False, "Fit the probabilities to the answers, by cross-validation.", "Classifying")
    question: Any = option(
        None, "With a row for each choice: a column that tells its question.", "Reranking", flag_type=_NAMES
    )
    first_pass: Any = option(None, "The column of another system's scores.", "Reranking", flag_type=_NAMES)
    weight: float = option(1.0, "What the model's score counts beside those.", "Reranking")

    def model_post_init(self, _: Any) -> None:
        if self.shots and self.examples is None:
            raise conflict("shots is for worked examples. Give a table of them with examples=.", "examples")
        if self.choices is not None and (self.last_word or self.question or self.first_pass):
            raise conflict("choices= labels each text. Leave out last_word, question= and first_pass.", "choices")
        if self.rotate and self.letters is False:
            raise conflict("rotate is for lettered choices. Leave out letters=False.", "letters")
        if self.remove_prior and self.first_pass:
            raise conflict("remove_prior is for labels, and not for reranking. Leave out first_pass.", "remove_prior")
        if self.last_word and (self.answer is not None or self.first_pass):
            wording = "With last_word=True the text holds its answer. Leave out answer= and first_pass."
            raise conflict(wording, "last_word")
        if not math.isfinite(self.weight):
            wording = f"weight must be a finite number, not {self.weight}."
            raise LogprobeError(wording, kind="bad value", option="weight")
        if self.weight != 1 and not self.first_pass:
            wording = "weight is for adding to another system's scores. Name their column with first_pass."
            raise conflict(wording, "first_pass")
        if self.blank is not None and not self.blank.strip():
            wording = "blank must be the mark that stands for a choice, such as '_', not {value!r}."
            raise LogprobeError(wording, kind="bad value", option="blank", value=self.blank)


class PredictionOptions(Options):
    """The options of `logprobe.predict`."""

    k: int = option(10, "How many to list.", "Prediction", "-k", "--k")
    unit: Literal["token", "word"] = option("token", "Tokens, or whole words.", "Prediction")
    candidates: Any = option(
        None, "Your own words to weigh: is,are. Repeat it for words with commas.", "Prediction", flag_type=_NAMES
    )
    candidate_column: Any = option(
        None, "A column with each row's own candidate. May be repeated.", "Prediction", flag_type=_NAMES
    )
    norms: bool = option(False, "Weigh people's completions in cloze norms: Answer_1, Percent_1…", "Prediction")

    def model_post_init(self, _: Any) -> None:
        if (self.candidates is not None) + bool(self.candidate_column) + self.norms > 1:
            wording = "Give the words to weigh in one way: as candidates, by candidate_column, or with norms=True."
            raise conflict(wording, "candidates")


class EvaluationOptions(Options):
    """The options of `logprobe.evaluate`."""

    group: Any = option(None, "A column to give figures and verdicts by. May be repeated.", "Tables", flag_type=_NAMES)
    contamination: bool = option(False, "Test whether each model was trained on data like each task's.", "Measures")
    folder: Any = option(
        None, "Keep finished cells here, so that a rerun scores only new ones.", "Output", flag_type=str | None
    )


class SamplingOptions(Options):
    """The options of `logprobe.generate` that say how tokens are drawn."""

    max_new_tokens: int = option(60, "The longest continuation.", "Sampling", ge=1, le=_MOST_TOKENS)
    temperature: float = option(1.0, "Divides the logits. 0 is greedy.", "Sampling")
    top_k: int = option(0, "Sample from this many of the likeliest tokens.", "Sampling", ge=0, le=2**31)
    top_p: float = option(0.9, "Sample from this much probability.", "Sampling", gt=0, le=1)
    seed: int = option(0, "Makes it repeatable.", "Sampling", ge=0, le=2**63 - 1)

    def model_post_init(self, _: Any) -> None:
        if not (self.temperature == 0 or 1e-6 <= self.temperature < math.inf):
            wording = f"temperature must be 0, for greedy decoding, or 1e-6 or more, not {self.temperature!r}."
            raise LogprobeError(wording, kind="bad value", option="temperature")


class _WithGrids(Options):
    """Options that hold a tuple of numbers, which may be given as a list, as one number or as a string: "0.5,1"."""

    @field_validator("bias_scales", "temperatures", mode="before", check_fields=False)
    @classmethod
    def _parse_numbers(cls, given: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        if given is None:
            return cls.model_fields[name].default
        values = given.replace(",", " ").split() if isinstance(given, str) else given
        try:
            return tuple(map(float, values if isinstance(values, Iterable) else [values]))
        except (TypeError, ValueError):
            wording = name + " must be numbers, such as 0.5,1, not {value!r}."
            raise LogprobeError(wording, kind="bad value", option=name, value=given) from None


class SweepOptions(_WithGrids):
    """The options of `logprobe.sweep`, besides those of sampling."""

    bias_scales: Any = option(
        (1.0, 0.9, 0.8, 0.7, 0.6, 0.5), "By default 1,0.9,0.8,0.7,0.6,0.5.", "Sweep", flag_type=str | None
    )
    temperatures: Any = option((0.9, 1.05, 1.1, 1.2), "By default 0.9,1.05,1.1,1.2.", "Sweep", flag_type=str | None)
    prompt_tokens: int = option(16, "How much of a text is the prompt.", "Sweep", ge=1, le=_MOST_TOKENS)

    def model_post_init(self, _: Any) -> None:
        if not self.bias_scales:
            raise LogprobeError("Give one or more numbers as bias_scales.", kind="bad value", option="bias_scales")


class TemperatureOptions(_WithGrids):
    """The options of `logprobe.fit_temperature`."""

    temperatures: Any = option((), "More points for the grid of 0.25 to 8: 0.9,1.1.", "Scoring", flag_type=str | None)

    def model_post_init(self, _: Any) -> None:
        if not all(1e-3 <= value <= 1e3 for value in self.temperatures):
            wording = f"temperatures must be numbers from 0.001 to 1,000, not {list(self.temperatures)}."
            raise LogprobeError(wording, kind="bad value", option="temperatures")


class RegressionOptions(Options):
    """The options of `logprobe.fit_reading_times`."""

    times: Any = option(..., "The column of reading times, in milliseconds.", "Regression", flag_type=str)
    lags: int = option(3, "How many earlier words may spill over.", "Regression", ge=0, le=20)
    language: str | None = option(None, "The language of the word frequencies. By default en.", "Regression")
    frequency: Any = option(
        None, "A column of your own word frequencies or counts.", "Regression", flag_type=str | None
    )
    keep_zeros: bool = option(False, "Fit times of 0, which mark skipped words.", "Regression")

    def model_post_init(self, _: Any) -> None:
        if self.language is not None and self.frequency is not None:
            raise conflict("Frequencies come from a language or from a column. Give one of the two.", "frequency")
