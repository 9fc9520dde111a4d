"""Each verb's examples. Its help shows them, and lists their flags before the others."""

from typing import Any

EXAMPLES = {
    "score": [
        'score -t "The horse raced past the barn fell." --by word',
        "score items.xlsx --column sentence -m openai-community/gpt2 -o scored.xlsx",
    ],
    "predict": ['predict -t "She drank a cup of" -k 5 -m openai-community/gpt2'],
    "pairs": ["pairs pairs.csv --good good --bad bad -m openai-community/gpt2 -o judged.csv"],
    "choose": ["choose questions.csv --context-column question -c A -c B --answer key -m openai-community/gpt2"],
    "compare": ["compare texts.csv -m openai-community/gpt2 -m distilbert/distilgpt2 -o comparison.html"],
    "regress": ["regress times.tsv -c word --group item --order zone --times rt --plot fit.png"],
    "calibrate length": ["calibrate length book.txt --split line -m openai-community/gpt2 -o length.json"],
    "calibrate temperature": ["calibrate temperature book.txt -m openai-community/gpt2"],
    "bias": ["bias book.txt -m openai-community/gpt2 -o bias.html"],
    "generate": ['generate -t "Once upon a time" --bias-scale 0.5 -m openai-community/gpt2'],
    "audit": ["audit openai-community/gpt2"],
    "train": ["train book.txt -o my-model"],
    "corpus": ["corpus data -m distilbert/distilgpt2 -o out"],
    "filter": ["filter out --min-words 20 --max-percentile 90 -o kept"],
    "view": ["view chapter.txt -m openai-community/gpt2"],
}
_COMMON = "Most used"


def with_examples(command: Any) -> Any:
    for verb, lines in EXAMPLES.items():
        own = command
        for word in verb.split():
            own = own.commands[word]
        own.epilog = "\n\n".join(["For example:", *(f"logprobe {line}" for line in lines)])
        typed = {word for line in lines for word in line.split() if word.startswith("-")}
        for flag in (each for each in own.params if typed & set(each.opts)):
            flag.rich_help_panel = _COMMON
        own.params.sort(key=lambda each: each.param_type_name == "option" and each.rich_help_panel != _COMMON)
    return command
