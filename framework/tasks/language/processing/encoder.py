"""From a conversation to tokens, and which of them are scored."""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from framework.tasks.language.processing import template_text
from framework.tasks.language.processing.chat_template import (
    ANSWER,
    CALL,
    IMAGE,
    QUESTION,
    RESULT,
    USUAL_DATE,
    ChatTemplate,
    Message,
    Span,
    TemplateError,
    with_tags,
)
from framework.tasks.language.processing.text_format import TextFormat

_CHARACTERS_A_TOKEN = 256  # More than any has, so that a book costs no more to read than its first pages.


class Encoded(NamedTuple):
    ids: list[int]  # To the last one that is scored. An image is one token or, for a model's own processor, a few.
    scored: list[range]
    is_cut: bool
    text: str = ""  # What the template gave.
    source: list[int] | None = None  # What an encoder reads. `ids` is then the answer alone.
    loses_images: bool = False


class _Tokens(NamedTuple):
    ids: list[int]
    starts: list[int]
    ends: list[int]


@dataclass
class ChatEncoder:
    format: TextFormat
    source: str | Mapping[str, str] | None  # The chat template.
    max_length: int
    seq2seq: bool
    takes_parts: bool  # Whether a message's content is a list of texts and images.
    marks_images: bool  # Whether an image gets a token that the model does not know.
    date: str = USUAL_DATE
    options: Mapping[str, Any] = field(default_factory=dict)
    keeps_reasoning: bool = False
    checkpoint_stops: Sequence[int] = ()
    add_special_tokens: bool = False  # Whether a template's text gets what the tokenizer puts before a text.

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def backend(self) -> Any:
        backend = self.format.copy_of_backend()
        if self.marks_images:
            backend.add_special_tokens([IMAGE])
        return backend

    @cached_property
    def template(self) -> ChatTemplate | None:
        if not self.source:
            return None
        return ChatTemplate(
            self.format.processor, self.source, self.takes_parts, self.date, self.options, self.keeps_reasoning
        )

    @cached_property
    def stop_ids(self) -> list[int]:
        """The end of a text, and the mark with which the template ends an answer."""
        if self.seq2seq or not self.template:
            return [self._end_id]
        end = self._probed_end(self.template, [QUESTION, ANSWER], self._answer_closing)[0]
        return sorted({self.format.tokenizer.eos_token_id, end} - {None})

    @cached_property
    def marks(self) -> dict[int, str]:
        """The tokens that were added to the vocabulary, such as those that end a turn."""
        added = self.format.tokenizer.added_tokens_decoder
        return {number: token.content for number, token in added.items() if token.content.strip()}

    def encode(self, messages: Sequence[Message], to_the_end: bool = False) -> Encoded:
        """Encode messages whose last one is the assistant's."""
        longest = _CHARACTERS_A_TOKEN * self.max_length
        messages = [message | {"content": message["content"][:longest]} for message in messages]
        if self.seq2seq:
            return self._source_and_answer(messages)
        if not self.template:
            prompt = self.prompt(messages[:-1])[1]
            ids = [*prompt, *self._ids(self._plain_answer(messages[-1])), self._end_id]
            return self._cut(messages, ids, {len(messages) - 1: range(len(prompt), len(ids))}, "")
        rendered = self.template.render(messages)
        text = rendered + (self._call_closing if "tool_calls" in messages[-1] else self._answer_closing)
        tokens, turns = self._tokens(text), {}
        for span in self.template.spans(messages, rendered):
            first = bisect_left(tokens.starts, span.start)
            if first and tokens.ends[first - 1] > span.start:  # It begins in the opening.
                first -= 1
            is_last = to_the_end and span.turn == len(messages) - 1
            turns[span.turn] = range(max(1, first), len(tokens.ids) if is_last else self._end_mark(tokens, span) + 1)
            if turns[span.turn].stop > self.max_length:
                break
        return self._cut(messages, tokens.ids, turns, text)

    def prompt(self, messages: Sequence[Message]) -> tuple[str, list[int]]:
        """The text and the tokens after which the assistant speaks."""
        if self.template:
            text = self.template.prompt(messages)
        elif [message["role"] for message in messages] == ["user"] and not messages[0].get("options", {}).get("tools"):
            text = messages[0]["content"]
        else:
            raise TemplateError("the model has no chat template, which a system prompt, tools or several turns need")
        if self.seq2seq:
            return text, self._source(text)
        return text, self.opening(text, self.adds_marks(text))

    def cuts(self, text: str, ids: list[int]) -> bool:
        """Whether a prompt has lost its end, as only that of an encoder can."""
        return self.seq2seq and len(ids) == self.max_length and len(self._source(text, 1)) > self.max_length

    def adds_marks(self, text: str) -> bool:
        """A processor of images adds the tokenizer's BOS, unless the template has written it."""
        if not self.template:
            return True
        first = self.format.tokenizer.bos_token
        return self.add_special_tokens and not (first and text.startswith(first))

    def opening(self, text: str, marked: bool = True) -> list[int]:
        """Encode a text with what the tokenizer puts before it. The result is never empty."""
        tokens = self.backend.encode(text, add_special_tokens=marked)
        ids, is_added = tokens.ids, tokens.special_tokens_mask
        ends = marked and text and is_added[-1:] == [1] and ids[-1] == self.format.tokenizer.eos_token_id
        first = self.format.tokenizer.bos_token_id
        return ids[: len(ids) - bool(ends)] or [self._end_id if first is None else first]

    def early_stop(self, messages: Sequence[Message], encoded: Encoded) -> str | None:
        """A token that would end generation in the middle of a scored answer."""
        stops = {number: self.marks[number] for number in self._every_stop if number in self.marks}
        for message in messages[-1:] if self.seq2seq else messages:
            if message["role"] == "assistant" and message.get("weight", 1):
                text = json.dumps(message, ensure_ascii=False)
                if found := next((token for token in stops.values() if token in text), None):
                    return found
        stops.pop(self.format.tokenizer.unk_token_id, None)
        inside = (number for span in encoded.scored for number in encoded.ids[span.start : span.stop - 1])
        return next((stops[number] for number in inside if number in stops), None) if self.template else None

    def _ids(self, text: str) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    def _tokens(self, text: str) -> _Tokens:
        tokens = self.backend.encode(text, add_special_tokens=self.adds_marks(text))
        offsets = tokens.offsets
        while offsets and offsets[-1] == (0, 0):  # What the tokenizer puts after a text.
            offsets.pop()
        return _Tokens(tokens.ids[: len(offsets)], [start for start, _ in offsets], [end for _, end in offsets])

    @cached_property
    def _end_id(self) -> int:
        if (number := self.format.tokenizer.eos_token_id) is None:
            raise TemplateError("the tokenizer has no token that ends a text")
        return int(number)

    @cached_property
    def _every_stop(self) -> set[int]:
        return {*self.stop_ids, *self.checkpoint_stops}

    def _end_mark(self, tokens: _Tokens, span: Span) -> int:
        """The mark after an answer's text. A call of tools has marks inside, and ends where generation would stop."""
        ids, position = tokens.ids, bisect_left(tokens.starts, span.end)
        if span.limit is None:
            while position < len(ids) and not self.backend.decode([ids[position]], False).strip():
                position += 1
            if position < len(ids) and ids[position] in self.marks:
                return position
            raise TemplateError(f"no special token ends the assistant's turn {span.turn + 1}, so it would never stop")
        for place in range(position, bisect_left(tokens.starts, span.limit)):
            if ids[place] in self._every_stop:
                return place
        raise TemplateError(
            f"no stop token of the model (eos_token_id in its generation_config.json) ends the tool call of turn "
            f"{span.turn + 1}, so it would never stop"
        )

    def _probed_end(self, template: ChatTemplate, messages: list[Message], closing: str = "") -> tuple[int, str]:
        """The mark that ends the first answer, and the text from the end of its span up to and with that mark."""
        text = template.render(messages)
        span, tokens = next(template.spans(messages, text)), self._tokens(text + closing)
        position = self._end_mark(tokens, span)
        return tokens.ids[position], (text + closing)[span.end : tokens.ends[position]]

    def _closing(self, answer: Message, following: Message) -> str:
        """What a last answer lacks where, as in GLM's templates, the mark of the next role ends it."""
        assert self.template
        try:
            self._probed_end(self.template, [QUESTION, answer])
        except TemplateError:
            ending = self._probed_end(self.template, [QUESTION, answer, following])[1]
            text = self.template.render([QUESTION, answer])
            written = text[next(self.template.spans([QUESTION, answer], text)).end :]
            return ending.removeprefix(written)
        return ""

    @cached_property
    def _answer_closing(self) -> str:
        return self._closing(ANSWER, QUESTION)

    @cached_property
    def _call_closing(self) -> str:
        return self._closing(CALL, RESULT)

    def _cut(self, messages: Sequence[Message], ids: list[int], turns: dict[int, range], text: str) -> Encoded:
        wanted = {number: span for number, span in turns.items() if messages[number].get("weight", 1)}
        kept = {number: own for number, span in wanted.items() if (own := span[: max(0, self.max_length - span.start)])}
        last = max(kept, default=0)
        is_cut = kept != wanted or len(messages) - 1 not in turns
        loses = (self.takes_parts or self.marks_images) and any(IMAGE in own["content"] for own in messages[last:])
        return Encoded(ids[: kept[last].stop] if kept else [], list(kept.values()), is_cut, text, None, loses)

    def _source(self, text: str, room: int = 0) -> list[int]:
        """The template that an export gives a model without one writes the tokenizer's marks itself."""
        options = {"max_length": self.max_length + room, "add_special_tokens": not template_text.is_plain(self.source)}
        return list(self.format.tokenizer(text, truncation=True, **options).input_ids) or [self._end_id]

    def _source_and_answer(self, messages: Sequence[Message]) -> Encoded:
        text, source = self.prompt(messages[:-1])
        answer = self.format.tokenizer(text_target=self._plain_answer(messages[-1]), verbose=False).input_ids
        if self._end_id not in answer[-2:]:  # mBART's language follows it.
            answer.append(self._end_id)
        kept = answer[: self.max_length]
        return Encoded(kept, [range(len(kept))], self.cuts(text, source) or len(kept) < len(answer), text, source)

    def _plain_answer(self, message: Message) -> str:
        """The text of an answer that no template renders."""
        if "tool_calls" in message:
            raise TemplateError("it has tool calls, and no chat template writes the model's answers")
        return str((with_tags(message) if self.keeps_reasoning else message)["content"])
