"""A model's chat template: rendering a conversation, and finding where the assistant speaks in it.

Few templates mark that, and none says how it treats reasoning or tool calls. So all of it is found by rendering
conversations in which a stand-in takes the place of one text.
"""

import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from framework.tasks.language.processing import template_text
from framework.tasks.language.processing.template_text import STAND_IN

# A turn has `role` and `content`, and perhaps `weight`, `reasoning_content`, `tool_calls`, `tool_call_id` and `name`.
# The first turn may hold `options`, the template's variables for the whole conversation, such as `tools`.
Message = dict[str, Any]

IMAGE = "<image>"
# For a model that has no template.
TRANSCRIPT = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
USUAL_DATE = "2026-01-01"
QUESTION, ANSWER = ({"role": role, "content": "Hello"} for role in ("user", "assistant"))
_CALL_ID = "call00001"  # Mistral's templates want nine letters or digits.
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": {"name": "greet", "arguments": {"to": "all"}}}],
}
RESULT = {"role": "tool", "content": "Hello", "tool_call_id": _CALL_ID, "name": "greet"}
_THOUGHT = "\ue000thought\ue001"
_TAGGED = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)


class TemplateError(ValueError):
    """The template refuses a conversation, or hides where the assistant speaks."""


class Span(NamedTuple):
    """An assistant's turn in a rendered conversation."""

    turn: int
    start: int
    end: int  # Before its end mark or, in a turn that calls tools, before the name of the last.
    limit: int | None = None  # In a turn that calls tools: its end mark comes before this place.


@dataclass
class ChatTemplate:
    renderer: Any  # A tokenizer or a processor of transformers.
    source: str | Mapping[str, str]  # A few models have a second template, `tool_use`, beside `default`.
    takes_parts: bool  # Whether a message's content is a list of texts and images.
    date: str
    options: Mapping[str, Any]
    keeps_reasoning: bool  # Whether reasoning that the template has no place for is written between tags.

    def render(self, messages: Sequence[Message], opens_answer: bool = False) -> str:
        if not self.keeps_reasoning:
            return self._rendered(messages, opens_answer)
        if any("reasoning_content" in message for message in messages) and not self._reads_reasoning:
            messages = list(map(with_tags, messages))
        last = messages[-1]
        if last["role"] == "assistant" and "</think>" in last["content"] and self._strips_tags:
            marked = self._rendered([*messages[:-1], last | {"content": _THOUGHT}], opens_answer)
            return marked.replace(_THOUGHT, last["content"], 1)
        return self._rendered(messages, opens_answer)

    def prompt(self, messages: Sequence[Message]) -> str:
        """Render a prompt that ends as in training, although some templates would open a thought that no answer has."""
        options = self._options_of(messages)
        if options.get("enable_thinking") is not False or self._opening == "same":
            return self.render(messages, True)
        if self._opening == "shorter" and options.get("tools"):  # A call may start otherwise than an answer.
            return self.render(messages, True)
        return self.render([*messages, ANSWER | {"content": STAND_IN}]).partition(STAND_IN)[0].rstrip(" ")

    def spans(self, messages: Sequence[Message], whole: str) -> Iterator[Span]:
        """Yield the spans of the assistant's turns in `whole`, which is what `render` made of the messages."""
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                yield (self._call_span if "tool_calls" in message else self._answer_span)(messages, turn, whole)

    def left_out(self, messages: Sequence[Message], whole: str) -> str | None:
        """What the template does not read of a conversation, other than reasoning. It may rewrite what it reads."""
        for turn, message in enumerate(messages):
            is_verbatim = all(part.strip() in whole for part in message["content"].split(IMAGE))
            if not is_verbatim and STAND_IN not in self.render(_changed(messages, turn, content=STAND_IN)):
                return f"the text of turn {turn + 1}, the {message['role']}'s"
            for number in range(len(message.get("tool_calls", ()))):
                if STAND_IN not in self.render(_with_call_marked(messages, turn, number)):
                    return f"tool call {number + 1} of turn {turn + 1}"
        options = self._options_of(messages)
        if options.get("tools") and whole == self.render(_changed(messages, 0, options=options | {"tools": None})):
            return "its tools"
        return None

    def check_option(self, name: str) -> None:
        if not name.isidentifier() or not any(re.search(rf"\b{name}\b", own) for own in self._texts.values()):
            raise TemplateError(f"the chat template has no variable {name!r:.40}")
        if not self._is_variable(name):
            raise TemplateError(f"{name} is an argument of apply_chat_template, and no variable of the template")

    def lead_in(self) -> str:
        """What the template writes between its prompt and every answer that has no reasoning."""
        if self._opening != "shorter":
            return ""
        opening, before = self._openings
        return before[len(opening) :].strip()

    def around_reasoning(self) -> tuple[str, str]:
        """What a model that thinks generates before its reasoning, and between that and its answer."""
        question = QUESTION | {"options": {"enable_thinking": True}}
        whole = self.render([question, ANSWER | {"content": STAND_IN, "reasoning_content": _THOUGHT}])
        before, _, rest = whole.partition(_THOUGHT)
        return before[_shared_length(before, self.render([question], True)) :].strip(), rest.partition(STAND_IN)[
            0
        ].strip()

    def standalone(self, thinks: bool | None) -> dict[str, str]:
        """Return, by name, templates that give this one's prompts with no argument."""
        options = ({} if thinks is None else {"enable_thinking": thinks}) | dict(self.options)
        texts = self._texts
        if options.get("enable_thinking") is False and self._opening != "same":
            texts = {
                name: template_text.opening_as_in_training(text, self._opening == "other", self.takes_parts)
                for name, text in texts.items()
            }
        return {
            name: template_text.with_defaults(text, {key: own for key, own in options.items() if key in text})
            for name, text in texts.items()
        }

    @cached_property
    def _texts(self) -> dict[str, str]:
        given = {"default": self.source} if isinstance(self.source, str) else self.source
        if "default" not in given:
            raise TemplateError(f"the model has the templates {', '.join(given)}, and no default")
        return {name: template_text.with_date(text, self.date) for name, text in given.items()}

    def _options_of(self, messages: Sequence[Message]) -> dict[str, Any]:
        return dict(self.options) | messages[0].get("options", {})

    @cached_property
    def _arguments(self) -> set[str]:
        return {*inspect.signature(self.renderer.apply_chat_template).parameters, "messages"} - {"tools", "documents"}

    def _is_variable(self, name: str) -> bool:
        return name not in self._arguments

    def _rendered(self, messages: Sequence[Message], opens_answer: bool) -> str:
        if any("tool_calls" in message for message in messages) and self._takes_arguments_as_text:
            messages = list(map(_with_arguments_as_text, messages))
        return self._applied(messages, opens_answer)

    def _applied(self, messages: Sequence[Message], opens_answer: bool) -> str:
        import jinja2

        options = self._options_of(messages)
        text = self._texts["tool_use" if options.get("tools") and "tool_use" in self._texts else "default"]
        options = {name: value for name, value in options.items() if name in text and self._is_variable(name)}
        given = [_for_template(message, self.takes_parts) for message in messages]
        try:
            return str(
                self.renderer.apply_chat_template(
                    given, chat_template=text, tokenize=False, add_generation_prompt=opens_answer, **options
                )
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise TemplateError(f"the chat template says: {error}") from None

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """transformers' convention is a mapping, and some templates join OpenAI's JSON text to their own."""
        try:
            self._applied([QUESTION, CALL], False)
        except TemplateError:
            return True
        return False

    @cached_property
    def _reads_reasoning(self) -> bool:
        question = QUESTION | {"options": {"enable_thinking": True}}
        return _THOUGHT in self._applied([question, ANSWER | {"reasoning_content": _THOUGHT}], False)

    @cached_property
    def _strips_tags(self) -> bool:
        """The template of DeepSeek-R1 strips reasoning from the last answer too, and not only from earlier turns."""
        question = QUESTION | {"options": {"enable_thinking": True}}
        return _THOUGHT not in self._applied([question, with_tags(ANSWER | {"reasoning_content": _THOUGHT})], False)

    @cached_property
    def _openings(self) -> tuple[str, str]:
        """The template's prompt, and what stands before an answer in a whole conversation."""
        question = QUESTION | {"options": {"enable_thinking": False}}
        whole = self.render([question, ANSWER | {"content": STAND_IN}])
        return self.render([question], True), whole.partition(STAND_IN)[0]

    @cached_property
    def _opening(self) -> Literal["same", "shorter", "other"]:
        opening, before = self._openings
        if opening.rstrip() == before.rstrip():
            return "same"
        return "shorter" if before.startswith(opening) else "other"

    def _answer_span(self, messages: Sequence[Message], turn: int, whole: str) -> Span:
        before, found, after = self.render(_changed(messages, turn, content=STAND_IN)).partition(STAND_IN)
        # All that the model must generate after the opening is scored, such as a space before the first word.
        start = None
        if turn and whole.startswith(opening := self.render(messages[:turn], True)):
            start = len(opening)
        elif turn and "reasoning_content" in messages[turn]:
            start = self._start_after_previous(messages, turn, whole)
        elif whole.startswith(before):
            start = len(before)
        elif turn:
            start = self._start_after_previous(messages, turn, whole)
        if not found or start is None or not whole.endswith(after) or start > len(whole) - len(after):
            raise TemplateError(f"the assistant's tokens cannot be found in turn {turn + 1}")
        return Span(turn, start, len(whole) - len(after))

    def _call_span(self, messages: Sequence[Message], turn: int, whole: str) -> Span:
        last = len(messages[turn]["tool_calls"]) - 1
        before, found, _ = self.render(_with_call_marked(messages, turn, last)).partition(STAND_IN)
        if not found:
            raise TemplateError(f"the chat template leaves out a tool call of turn {turn + 1}")
        start = self._start_after_previous(messages, turn, whole) if turn else None
        if start is None or not whole.startswith(before) or start > len(before):
            raise TemplateError(f"the assistant's tokens cannot be found in turn {turn + 1}")
        following = self.render(_changed(messages, turn + 1, content=STAND_IN)).find(STAND_IN)
        return Span(turn, start, len(before), following if following > len(before) else 2**62)

    def _start_after_previous(self, messages: Sequence[Message], turn: int, whole: str) -> int | None:
        """Find where `whole` stops following the prompt, from the turn before on, since earlier turns may differ."""
        marked = _changed(messages, turn - 1, content=STAND_IN)
        _, found, after = self.render(marked).partition(STAND_IN)
        if not found or not whole.endswith(after):
            return None
        bridge = self.render(marked[:turn], True).partition(STAND_IN)[2]
        return len(whole) - len(after) + _shared_length(bridge, after)


def reasoning_of(message: Message) -> tuple[str, str]:
    """An assistant's reasoning, under its key or between tags, and the answer without it."""
    if "</think>" in message["content"] and (tagged := _TAGGED.match(message["content"])):
        return message.get("reasoning_content") or tagged[1].strip(), message["content"][tagged.end() :]
    return message.get("reasoning_content", ""), message["content"]


def with_images_marked(messages: Sequence[Message], count: int) -> list[Message]:
    """Where no text says where they go, images stand before the first question."""
    marks = sum(message["content"].count(IMAGE) for message in messages)
    if marks == count:
        return list(messages)
    first = next((message for message in messages if message["role"] == "user"), None)
    if marks or first is None:
        noun = "image" if count == 1 else "images"
        raise ValueError(f"it has {count} {noun}, and its text has {marks} {IMAGE}")
    return [own | {"content": IMAGE * count + own["content"]} if own is first else own for own in messages]


def _shared_length(one: str, other: str) -> int:
    """Return the length of the beginning that two texts have in common."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (ours, theirs) in pairs if ours != theirs), min(len(one), len(other)))


def _changed(messages: Sequence[Message], turn: int, **entries: Any) -> list[Message]:
    return [message | entries if number == turn else message for number, message in enumerate(messages)]


def _with_call_marked(messages: Sequence[Message], turn: int, number: int) -> list[Message]:
    calls = list(messages[turn]["tool_calls"])
    calls[number] = calls[number] | {"function": calls[number]["function"] | {"name": STAND_IN}}
    return _changed(messages, turn, tool_calls=calls)


def with_tags(message: Message) -> Message:
    """Put a message's reasoning into its text, as models do whose templates have no place for it."""
    if "reasoning_content" not in message:
        return message
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"content": f"<think>\n{message['reasoning_content']}\n</think>\n\n{message['content']}"}


def _with_arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _for_template(message: Message, takes_parts: bool) -> Message:
    own = {key: value for key, value in message.items() if key != "options"}
    if "reasoning_content" in own:  # Each family has its name for it.
        own |= dict.fromkeys(("thinking", "reasoning"), own["reasoning_content"])
    if not takes_parts:
        return own
    parts: list[dict[str, str]] = []
    for number, text in enumerate(own["content"].split(IMAGE)):
        if number:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return own | {"content": parts or [{"type": "text", "text": ""}]}
