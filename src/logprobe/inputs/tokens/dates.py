"""A fixed date for the chat templates that write today's, so that scores don't change overnight."""

from datetime import datetime

DATE = datetime(2024, 7, 26)  # the one that Llama 3.1's template falls back on

_FIELDS = {f"%{letter}": DATE.strftime(f"%{letter}") for letter in "aAbBcdDeFfHIjmMpRSTuUwWxXyYzZ"}
_FIELDS |= {f"%-{letter}": _FIELDS[f"%{letter}"].lstrip("0") or "0" for letter in "dHIjmMS"}
# transformers passes no function to a template, so this one is written in the template's own language.
_MACRO = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{field}', '{value}')" for field, value in _FIELDS.items())
    + " }}{% endmacro %}\n"
)


def with_fixed_date(template: str) -> str:
    return _MACRO + template if "strftime_now" in template else template
