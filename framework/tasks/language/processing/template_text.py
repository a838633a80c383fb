"""Additions to the Jinja text of a chat template, with which it renders anywhere as it does in a run."""

import datetime
import re
from collections.abc import Mapping
from typing import Any

STAND_IN = "\ue000answer\ue001"  # It has Unicode's private characters, which no template trims or splits at.
_DIRECTIVES = "aAbBdDeFHIjmMpSyY"
_FRAME_START, _FRAME_END = "{# The system prompt and affixes of the run #}\n", "{# End of the affixes #}\n"
_PLAIN = "{# The model has no template of its own #}\n"


def literal(value: Any) -> str:
    """Plain data as a Jinja expression. Jinja reads Python's escapes, so a user's text stays text."""
    return ascii(value)


def with_date(template: str, date: str) -> str:
    """transformers gives templates the clock as `strftime_now`, and a macro of that name takes its place."""
    if "strftime_now" not in template:
        return template
    day = datetime.date.fromisoformat(date)
    values = {f"%{letter}": day.strftime(f"%{letter}") for letter in _DIRECTIVES}
    values |= {"%-d": str(day.day), "%-m": str(day.month)}
    filters = "".join(f" | replace({literal(old)}, {literal(new)})" for old, new in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def with_defaults(template: str, options: Mapping[str, Any]) -> str:
    """A caller of `apply_chat_template` can still give other values. The names must be identifiers."""
    lines = [
        f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {literal(value)} %}}{{% endif %}}\n"
        for name, value in options.items()
    ]
    return "".join(lines) + template


def opening_as_in_training(template: str, also_with_tools: bool, takes_parts: bool) -> str:
    """Return a template whose prompt is all that stands before an answer without reasoning in training."""
    answer = {"role": "assistant", "content": [{"type": "text", "text": STAND_IN}] if takes_parts else STAND_IN}
    condition = "add_generation_prompt and not enable_thinking" + ("" if also_with_tools else " and not tools")
    body = template.removesuffix("\n")  # Jinja drops a template's last line break.
    return (
        f"{{% set opens_answer = {condition} %}}{{% if opens_answer %}}"
        f"{{% set messages = messages + [{literal(answer)}] %}}{{% set add_generation_prompt = false %}}{{% endif %}}"
        f"{{% set whole_text %}}\n{body}{{{{ '' }}}}{{% endset %}}"
        f"{{{{ whole_text.split({literal(STAND_IN)})[0].rstrip(' ') if opens_answer else whole_text }}}}"
    )


def with_frame(template: str, system: str | None, prefix: str, suffix: str, takes_parts: bool) -> str:
    """Make the template add the system prompt if there is none, and the affixes around each of the user's turns."""
    if not (system or prefix or suffix):
        return template

    def content(text: str) -> str:
        return literal([{"type": "text", "text": text}] if takes_parts else text)

    # A run puts the images of a question before its prefix, and so the prefix joins the first text.
    of_parts = (
        "{% set images = message.content | rejectattr('type', 'eq', 'text') | list %}"
        "{% set texts = message.content | selectattr('type', 'eq', 'text') | list %}"
        "{% if message.content == images + texts %}"
        f"{{% set text = {literal(prefix)} ~ (texts | map(attribute='text') | join) ~ {literal(suffix)} %}}"
        "{% set content = images + [{'type': 'text', 'text': text}] %}"
        f"{{% else %}}{{% set content = {content(prefix)} + message.content + {content(suffix)} %}}{{% endif %}}"
    )
    of_text = f"{{% set content = {literal(prefix)} ~ message.content ~ {literal(suffix)} %}}"
    lines = [
        "{% set framed = namespace(messages=[]) %}",
        "{% for message in messages %}{% if message.role == 'user' %}",
        f"{{% if message.content is string %}}{of_text}{{% else %}}{of_parts}{{% endif %}}" if takes_parts else of_text,
        "{% set framed.messages = framed.messages + [dict(message, content=content)] %}",
        "{% else %}{% set framed.messages = framed.messages + [message] %}{% endif %}{% endfor %}",
        "{% set messages = framed.messages %}",
    ]
    if system:
        first = f"{{'role': 'system', 'content': {content(system)}}}"
        lines.append(f"{{% if messages[0].role != 'system' %}}{{% set messages = [{first}] + messages %}}{{% endif %}}")
    return _FRAME_START + "\n".join(lines) + _FRAME_END + template


def without_frame(template: str) -> str:
    """Undo `with_frame`, since a run that starts from an export would otherwise add its affixes twice."""
    return re.sub(f"{re.escape(_FRAME_START)}.*?{re.escape(_FRAME_END)}", "", template, flags=re.DOTALL)


def plain_template(before: str, after: str, end: str) -> str:
    """Make a template for a model that has none, with the tokenizer's marks around the prompt and after the answer."""
    return (
        f"{_PLAIN}{{{{ {literal(before)} }}}}{{% for message in messages %}}{{{{ message.content }}}}"
        f"{{{{ {literal(end)} if message.role == 'assistant' else {literal(after)} }}}}{{% endfor %}}"
    )


def is_plain(template: Any) -> bool:
    return isinstance(template, str) and _PLAIN in template
