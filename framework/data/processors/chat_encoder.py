"""From a conversation to tokens, and which of them are scored."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from framework.data.processors.chat_template import IMAGE, Message, TemplateError, as_parts, assistant_spans
from framework.data.processors.text_format import TextFormat

_CHARACTERS_A_TOKEN = 256  # More than any has, so that a book costs no more to read than its first pages.


class Encoded(NamedTuple):
    ids: list[int]  # To the last one that is scored. An image is one token or, for a model's own processor, a few.
    scored: list[range]
    is_cut: bool
    text: str = ""  # What the template gave.
    source: list[int] | None = None  # What an encoder reads. `ids` is then the answer alone.
    loses_images: bool = False


@dataclass
class ChatEncoder:
    format: TextFormat
    template: str | None
    max_length: int
    seq2seq: bool
    takes_parts: bool  # Whether a message's content is a list of texts and images.
    marks_images: bool  # Whether an image gets a token that the model does not know.

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def backend(self) -> Any:
        backend = self.format.copy_of_backend()
        backend.add_special_tokens([IMAGE] * self.marks_images)
        return backend

    @cached_property
    def chat_template(self) -> Any:
        return self.template or self.format.processor.chat_template

    @cached_property
    def stop_ids(self) -> list[int]:
        """The end of a text, and the mark with which the template ends an answer."""
        exchange = [{"role": role, "content": "Hello"} for role in ("user", "assistant")]
        probe = replace(self, max_length=2**20)
        vars(probe)["backend"] = self.backend
        return sorted({self.format.tokenizer.eos_token_id, probe.encode(exchange).ids[-1]} - {None})

    def encode(self, messages: Sequence[Message]) -> Encoded:
        """They end with the assistant's."""
        longest = _CHARACTERS_A_TOKEN * self.max_length
        messages = [message | {"content": message["content"][:longest]} for message in messages]
        if self.seq2seq:
            return self._source_and_answer(messages)
        if not self.chat_template:
            prompt = self.prompt(messages[:-1])[1]
            ids = [*prompt, *self._ids(messages[-1]["content"]), self._end_id]
            return self._cut(messages, ids, {len(messages) - 1: range(len(prompt), len(ids))}, "")
        text = self.render(messages, False)
        tokens = self.backend.encode(text, add_special_tokens=False)
        ids, offsets, turns = tokens.ids, tokens.offsets, {}
        starts = [start for start, _ in offsets]
        for number, start, end in assistant_spans(messages, text, self.render):
            first = bisect_left(starts, start)
            first -= bool(first and offsets[first - 1][1] > start)  # It begins in the opening.
            turns[number] = range(max(1, first), self._end_mark(ids, bisect_left(starts, end), number) + 1)
            if turns[number].stop > self.max_length:
                break
        return self._cut(messages, ids, turns, text)

    def prompt(self, messages: Sequence[Message]) -> tuple[str, list[int]]:
        """The text and the tokens after which the assistant speaks."""
        if self.chat_template:
            text = self.render(messages, True)
        elif [message["role"] for message in messages] == ["user"]:
            text = messages[0]["content"]
        else:
            raise TemplateError("the model has no chat template, which a system prompt or several turns need")
        return text, self._source(text) if self.seq2seq else self.opening(text, not self.chat_template)

    def opening(self, text: str, marked: bool = True) -> list[int]:
        """With what the tokenizer puts before a text, and never empty."""
        tokens = self.backend.encode(text, add_special_tokens=marked)
        ids, is_added = tokens.ids, tokens.special_tokens_mask
        ends = marked and text and is_added[-1:] == [1] and ids[-1] == self.format.tokenizer.eos_token_id
        first = self.format.tokenizer.bos_token_id
        return ids[: len(ids) - bool(ends)] or [self._end_id if first is None else first]

    def render(self, messages: Sequence[Message], opens_answer: bool) -> str:
        import jinja2

        given = list(map(as_parts, messages)) if self.takes_parts else list(messages)
        options = {"chat_template": self.template, "tokenize": False, "add_generation_prompt": opens_answer}
        try:
            return str(self.format.processor.apply_chat_template(given, **options))
        except (jinja2.TemplateError, TypeError) as error:
            raise TemplateError(f"the chat template says: {error}") from None

    def _ids(self, text: str) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _end_id(self) -> int:
        if (number := self.format.tokenizer.eos_token_id) is None:
            raise TemplateError("the tokenizer has no token that ends a text")
        return int(number)

    @cached_property
    def _marks(self) -> set[int]:
        return {number for number, token in self.backend.get_added_tokens_decoder().items() if token.content.strip()}

    def _end_mark(self, ids: list[int], position: int, turn: int) -> int:
        while position < len(ids) and not self.backend.decode([ids[position]], False).strip():
            position += 1
        if position == len(ids) or ids[position] not in self._marks:
            raise TemplateError(f"no special token ends the assistant's turn {turn + 1}, so it would never stop")
        return position

    def _cut(self, messages: Sequence[Message], ids: list[int], turns: dict[int, range], text: str) -> Encoded:
        wanted = {number: span for number, span in turns.items() if messages[number].get("weight", 1)}
        kept = {number: own for number, span in wanted.items() if (own := span[: max(0, self.max_length - span.start)])}
        last = max(kept, default=0)
        is_cut = kept != wanted or len(messages) - 1 not in turns
        loses = (self.takes_parts or self.marks_images) and any(IMAGE in own["content"] for own in messages[last:])
        return Encoded(ids[: kept[last].stop] if kept else [], list(kept.values()), is_cut, text, None, loses)

    def _source(self, text: str) -> list[int]:
        return list(self.format.tokenizer(text, truncation=True, max_length=self.max_length).input_ids) or [
            self._end_id
        ]

    def _source_and_answer(self, messages: Sequence[Message]) -> Encoded:
        text, source = self.prompt(messages[:-1])
        answer = self.format.tokenizer(text_target=messages[-1]["content"], verbose=False).input_ids
        answer += [self._end_id] * (answer[-1:] != [self._end_id])
        is_cut = len(source) == self.max_length and len(self.backend.encode(text)) > self.max_length
        kept = answer[: self.max_length]
        return Encoded(kept, [range(len(kept))], is_cut or len(kept) < len(answer), text, source)
