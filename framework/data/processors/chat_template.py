"""Where the assistant speaks in a rendered conversation. Few templates mark that, so it is found turn by turn."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

Message = dict[str, Any]
Render = Callable[[Sequence[Message], bool], str]  # From messages, and whether to add the assistant's opening.

IMAGE = "<image>"
# For a model that has no template.
TRANSCRIPT = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
_STAND_IN = "\ue000answer\ue001"  # Of Unicode's private characters, which no template trims or splits at.


class TemplateError(ValueError):
    """The template refuses a conversation, or hides where the assistant speaks."""


def assistant_spans(messages: Sequence[Message], whole: str, render: Render) -> Iterator[tuple[int, int, int]]:
    """For each of the assistant's turns: its number, and where in `whole` it starts and ends, before its end mark."""
    for number, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        marked = render([*messages[:number], message | {"content": _STAND_IN}, *messages[number + 1 :]], False)
        before, found, after = marked.partition(_STAND_IN)
        # All that the model must write after the opening is scored, such as a space before the first word.
        openings = [render(messages[:number], True), before] if number else [before]
        start = next((len(opening) for opening in openings if whole.startswith(opening)), None)
        if not found or start is None or not whole.endswith(after) or start > len(whole) - len(after):
            raise TemplateError(f"the assistant's tokens cannot be found in turn {number + 1}")
        yield number, start, len(whole) - len(after)


def as_parts(message: Message) -> Message:
    """As the templates of models that read images take a message."""
    parts: list[dict[str, str]] = []
    for number, text in enumerate(message["content"].split(IMAGE)):
        parts += [{"type": "image"}] * bool(number) + [{"type": "text", "text": text}] * bool(text)
    return message | {"content": parts or [{"type": "text", "text": ""}]}


def with_images_marked(messages: Sequence[Message], count: int) -> list[Message]:
    """Where no text says where they go, images stand before the first question."""
    marks = sum(message["content"].count(IMAGE) for message in messages)
    if marks == count:
        return list(messages)
    first = next((message for message in messages if message["role"] == "user"), None)
    if marks or first is None:
        raise ValueError(f"it has {count} image{'s' * (count != 1)}, and its text has {marks} {IMAGE}")
    return [own | {"content": IMAGE * count + own["content"]} if own is first else own for own in messages]
