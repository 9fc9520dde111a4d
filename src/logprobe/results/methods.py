"""The methods paragraph of a paper, and the works that it cites. Each private function gives some of its sentences."""

import pandas as pd

from logprobe.inputs.words import UNSPACED
from logprobe.results.base import Result
from logprobe.results.runs import run_names
from logprobe.results.settings import SAVED_REPLY, InputSettings, Settings
from logprobe.results.tables import Tables

_CITED = {"transformers": "Wolf et al., 2020", "kenlm": "Heafield, 2011"}
_HIDDEN = {
    "word-l2r": "each token was masked together with the later tokens of its word (Kauf & Ivanova, 2023)",
    "original": "each token was masked by itself",
    "whole-word": "each token was masked together with all of its word (Kauf & Ivanova, 2023)",
    "random": "tokens were masked at random",
}
_SELECTED = {"random": "at random", "content": "rare words first", "adaptive": "hard places first"}
_MEASURES = {
    "min_k": "Min-K% Prob with K = {percent:g} (Shi et al., 2024)",
    "min_k_plus": "Min-K%++ with K = {percent:g} (Zhang et al., 2024)",
    "zlib": "the mean log-probability over the text's size under zlib (Carlini et al., 2021)",
    "fast_detect": "the analytic Fast-DetectGPT score (Bao et al., 2024)",
    "binoculars": "the Binoculars score with {reference} as the observer (Hans et al., 2024)",
    "log_ratio": "the log-probability less that under {reference} (Moore & Lewis, 2010)",
    "ifd": "the perplexity after the context over that without it (Li et al., 2024)",
    "uid": "the variance of word surprisal (Meister et al., 2021)",
    "confidence": "the probability, the least likely word, and the least lead of a token over a listed alternative",
}
_MOST_ADDED = 4  # the start and end tokens that a window may hold besides the text
_LONGEST_QUOTED = 80
# The works that a paragraph may cite, by the way that it cites them.
_WORKS = {
    "Bao et al., 2024": (
        "Bao, G., et al. (2024). Fast-DetectGPT: Efficient zero-shot detection of machine-generated text via "
        "conditional probability curvature. ICLR."
    ),
    "Carlini et al., 2021": (
        "Carlini, N., et al. (2021). Extracting training data from large language models. USENIX Security."
    ),
    "Hans et al., 2024": (
        "Hans, A., et al. (2024). Spotting LLMs with Binoculars: Zero-shot detection of machine-generated text. ICML."
    ),
    "Heafield, 2011": "Heafield, K. (2011). KenLM: Faster and smaller language model queries. WMT.",
    "Kauf & Ivanova, 2023": (
        "Kauf, C., & Ivanova, A. A. (2023). A better way to do masked language model scoring. ACL."
    ),
    "Li et al., 2024": (
        "Li, M., et al. (2024). Superfiltering: Weak-to-strong data filtering for fast instruction-tuning. ACL."
    ),
    "Meister et al., 2021": (
        "Meister, C., et al. (2021). Revisiting the uniform information density hypothesis. EMNLP."
    ),
    "Moore & Lewis, 2010": (
        "Moore, R. C., & Lewis, W. (2010). Intelligent selection of language model training data. ACL."
    ),
    "Pimentel & Meister, 2024": "Pimentel, T., & Meister, C. (2024). How to compute the probability of a word. EMNLP.",
    "Salazar et al., 2020": (
        "Salazar, J., Liang, D., Nguyen, T. Q., & Kirchhoff, K. (2020). Masked language model scoring. ACL."
    ),
    "Shi et al., 2024": "Shi, W., et al. (2024). Detecting pretraining data from large language models. ICLR.",
    "Speer, 2022": "Speer, R. (2022). rspeer/wordfreq: v3.0. Zenodo. doi:10.5281/zenodo.7199437",
    "Wolf et al., 2020": (
        "Wolf, T., et al. (2020). Transformers: State-of-the-art natural language processing. EMNLP demonstrations."
    ),
    "Zhang et al., 2024": (
        "Zhang, J., et al. (2024). Min-K%++: Improved baseline for detecting pre-training data from large language "
        "models. arXiv:2404.02936."
    ),
}


def describe_methods(*runs: Result) -> str:
    """Return a paragraph on how the scores of one model or several were computed, from the settings that mattered."""
    settings = [Settings.of(each.settings) for each in runs]
    places: dict[str, int] = {}
    models: dict[str, list[str]] = {}  # for which a sentence holds
    for name, own, run in zip(run_names([each.settings for each in runs]), settings, runs, strict=True):
        for place, topic in enumerate(_topics(own, run.tables)):
            for sentence in topic:
                places.setdefault(sentence, place)
                models.setdefault(sentence, []).append(name)
    sentences = _reply(settings[0]) if settings[0].engine == SAVED_REPLY else [_models(settings)]
    for sentence in sorted(places, key=places.__getitem__):
        is_shared = len(models[sentence]) == len(runs)
        sentences.append(
            sentence if is_shared else f"For {_and(models[sentence])}, {sentence[0].lower()}{sentence[1:]}"
        )
    return " ".join(sentences)


def _topics(settings: Settings, tables: Tables) -> list[list[str]]:
    """Return the sentences that follow the one on the model, topic by topic."""
    topics = []
    if settings.engine != SAVED_REPLY:
        topics = [_logits(settings), _input(settings), _objective(settings), _windows(settings, tables)]
    return [*topics, _units(settings, tables["texts"]), _measures(settings)]


def with_references(text: str) -> str:
    """Return the text with a list of the works that it cites."""
    cited = [work for name, work in _WORKS.items() if name in text]
    if not cited:
        return f"{text}\n\nCite the model's own paper or model card."
    return "\n".join([text, "", "Cite the model's own paper or model card, and:", *cited])


def _reply(settings: Settings) -> list[str]:
    return [
        f"Log-probabilities are those that a server returned with the replies of {settings.model}. "
        f"They were read with logprobe {settings.versions['logprobe']}."
    ]


def _models(runs: list[Settings]) -> str:
    versions = {name: version for run in runs for name, version in run.versions.items() if version}
    ours = versions.pop("logprobe", "")
    libraries = _aside([f"{name} {version}" for name, version in versions.items() if name != "python"])
    if cited := [work for name, work in _CITED.items() if versions.get(name)]:
        libraries = f"{libraries[:-1]}; {'; '.join(cited)})"
    by_kind: dict[str, list[str]] = {}
    for run in runs:
        by_kind.setdefault(run.kind, []).append(run.model + _aside(_details(run)))
    models = [f"the {kind} language model{'s' * (len(own) > 1)} {_and(own)}" for kind, own in by_kind.items()]
    return f"Surprisal was computed with {', and with '.join(models)}, using logprobe {ours}{libraries}."


def _logits(settings: Settings) -> list[str]:
    sentences = []
    if settings.temperature not in (None, 1):
        sentences.append(f"The logits were divided by a temperature of {settings.temperature:g}.")
    if settings.bias:
        sentences.append(f"The {settings.bias} bias of the head was multiplied by {settings.bias_scale:g}.")
    return sentences


def _details(settings: Settings) -> list[str]:
    details = []
    if settings.source not in (None, settings.model):
        details.append(f"from {settings.source}")
    if settings.revision:
        details.append(f"revision {settings.revision}")
    if settings.tokenizer not in (None, settings.model, settings.source):
        details.append(f"tokenizer {settings.tokenizer}")
    if settings.dtype:
        details.append(settings.dtype)
    is_torch = "torch" in settings.versions  # whose engine lists shortcuts, which change no score
    if settings.engine and not is_torch:
        details.append(f"run by {settings.engine}")
    return details


def _input(settings: Settings) -> list[str]:
    if settings.chat:
        return _conversations(settings)
    roles = settings.input or InputSettings()
    sentences = []
    if roles.group or roles.order or roles.region_marker:
        how = "as they would be written"
        if settings.joiner is not None:
            how = f"with {settings.joiner!r} between them"
        sentences.append(f"The words or regions of each text were joined {how}, and tokenized as one string.")
    if roles.copies:
        sentences.append("A word that stood in several rows was scored once.")
    context = settings.context
    if roles.context_template:
        sentences.append(f"Each text followed a context of the form {roles.context_template!r}, which was not scored.")
    elif roles.context_column or context == "one for each text":
        sentences.append("Each text followed its own context, which was not scored.")
    if context and context != "one for each text":
        sentences.append(f"Every text was preceded by {_quoted(context)}, which was not scored.")
    if settings.markers:
        sentences.append("Special tokens typed in a text were read as those tokens.")
    return sentences


def _conversations(settings: Settings) -> list[str]:
    ending = "with the marker that ends it" if settings.eos else "without the marker that ends it"
    sentences = [
        "Conversations were written out with the model's chat template.",
        f"Each of the assistant's turns was scored, {ending}, and all else was context.",
    ]
    if settings.template_date:
        sentences.append(f"Any date in the template was fixed at {settings.template_date}.")
    return sentences


def _objective(settings: Settings) -> list[str]:
    if settings.kind == "masked":
        return _masking(settings)
    sentences = []
    if settings.processor:
        where = "in the prompt" if settings.kind == "causal" else "to the encoder"
        sentences.append(f"Each text's image or recording was prepared by the model's processor, and given {where}.")
        sentences += [f"The model was told the language ({settings.language})."] * bool(settings.language)
    if settings.chat:
        return sentences
    if settings.kind != "causal" and not settings.processor:
        sentences.append("The encoder read the context as its source, and the decoder scored the text as the target.")
    elif settings.start_token:
        sentences.append(f"The start token {settings.start_token} came first, so that every token was scored.")
    elif settings.bos is False:
        sentences.append("No start token was used, so a first token with nothing before it has no score.")
    if settings.eos:
        sentences.append("The end token was scored too, as part of the last word.")
    return sentences


def _masking(settings: Settings) -> list[str]:
    method = str(settings.method)
    sentences = [f"Scores are pseudo-log-likelihoods (Salazar et al., 2020): {_HIDDEN[method]}."]
    percent = 100 * (settings.mask_probability or 1)
    if method == "random":
        sentences.append(f"{percent:g}% were hidden at once (seed {settings.seed}), and draws were averaged.")
    elif percent < 100:
        chosen = _SELECTED[settings.select]
        sentences.append(f"Only {percent:g}% of the tokens were scored, chosen {chosen} (seed {settings.seed}).")
    return sentences


def _windows(settings: Settings, tables: Tables) -> list[str]:
    if not (window := settings.window):
        return []
    if _surely_fitted(window, settings, tables):
        return [f"Every text fitted whole in the window of {window:,} tokens."]
    origin = ", laid from the text's end" if settings.align == "end" else ""
    return [f"Long input was scored in windows of {window:,} tokens, {settings.stride:,} tokens apart{origin}."]


def _surely_fitted(window: int, settings: Settings, tables: Tables) -> bool:
    """Return whether every text is known to have fitted one window.

    A context's tokens are not counted. But in a later window, a prediction rests on all that is not the stride.
    """
    if not settings.context_hash and not settings.chat:
        return bool(tables["texts"].n_tokens.to_numpy().max(initial=0) + _MOST_ADDED <= window)
    longest = tables["tokens"].context_length.fillna(0).to_numpy(int).max(initial=0)
    is_from_start = settings.kind == "causal" and settings.align != "end"
    return is_from_start and bool(longest + _MOST_ADDED < window - (settings.stride or 0))


def _units(settings: Settings, texts: pd.DataFrame) -> list[str]:
    summed = "A word's surprisal is the sum of its tokens' negative log-probabilities, in bits"
    if settings.kind == "masked":
        return [f"{summed}."]
    if not (boundary := settings.word_boundary):
        return [f"{summed}, without a correction for the word's end."]
    ends = "a space, punctuation or a line break" if boundary == "punctuation" else "a space"
    sentences = [
        f"{summed}, corrected for the probability that the word ends there (Pimentel & Meister, 2024).",
        f"A word ended at the end token, or at a token that begins with {ends}.",
    ]
    if any(map(UNSPACED.search, texts.text.dropna())):
        sentences.append("Between the words of a script without spaces, no correction applies.")
    return sentences


def _measures(settings: Settings) -> list[str]:
    values = {"percent": 100 * (settings.min_k_share or 0), "reference": settings.reference}
    names = [name for name in settings.measures if name in _MEASURES]
    sentences = []
    if names:
        sentences.append(f"For each text we computed {'; '.join(_MEASURES[name].format(**values) for name in names)}.")
    if settings.context_gain:
        sentences.append("Context gain is the surprisal of a text alone less that after its context.")
    if settings.entropy:
        sentences.append("Entropy is that of the prediction of a token, or of a word's first token, in bits.")
    if settings.layers:
        sentences.append(
            f"Scores at layers {', '.join(map(str, settings.layers))} come from each layer's state through the "
            "final norm and the head, where layer 0 is the embeddings."
        )
    return sentences


def _quoted(context: str) -> str:
    if len(context) > _LONGEST_QUOTED:
        return f"one passage of {len(context):,} characters"
    return repr(context)


def _and(names: list[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def _aside(details: list[str]) -> str:
    return f" ({', '.join(details)})" if details else ""
