"""The works that a methods paragraph may cite, by the way that it cites them."""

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


def with_references(text: str) -> str:
    cited = [work for name, work in _WORKS.items() if name in text]
    if not cited:
        return f"{text}\n\nCite the model's own paper or model card."
    return "\n".join([text, "", "Cite the model's own paper or model card, and:", *cited])
