"""The part of an answer that later tokens cannot change, for a client that reads it as it is generated."""

import re
from dataclasses import dataclass

from framework.contracts import Draft, Listener
from framework.tasks.language.processing.processor import ChatProcessor
from framework.utils.texts import without_start_of

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass
class Drafting:
    """Turns one row's tokens into drafts for its listener."""

    processor: ChatProcessor
    listener: Listener
    prompt_tokens: int
    max_new_tokens: int
    _is_wanted: bool = True

    def __call__(self, tokens: list[int], has_ended: bool) -> bool:
        """Return whether the listener wants more."""
        if has_ended or len(tokens) >= self.max_new_tokens:
            self.finish(self.processor.answer_in(self.processor.decode(tokens)), len(tokens))
        else:
            text, reasoning = self._answer_so_far(self._settled_text(tokens))
            self._is_wanted = self.listener.hear(Draft(text, reasoning, self.prompt_tokens, len(tokens)))
        return self._is_wanted

    def finish(self, answer: dict[str, str], count: int | None) -> None:
        is_cut = count is not None and count >= self.max_new_tokens
        texts = answer["text"], answer.get("reasoning", "")
        if self._is_wanted:
            self.listener.hear(Draft(*texts, self.prompt_tokens, count, "length" if is_cut else "stop"))
        self._is_wanted = False

    def _settled_text(self, tokens: list[int]) -> str:
        tokenizer, end = self.processor.format.tokenizer, len(tokens)
        # SentencePiece decodes a run of bytes as a whole, and one bad byte spoils the characters before it.
        while end and _BYTE_TOKEN.fullmatch(tokenizer.convert_ids_to_tokens(tokens[end - 1]) or ""):
            end -= 1
        text = self.processor.decode(tokens[:end]).rstrip("\N{REPLACEMENT CHARACTER}")  # Part of a character.
        if tokenizer.clean_up_tokenization_spaces:  # It turns "do n ' t" into "don't".
            return " ".join(text.split(" ")[:-2])
        return text if self.processor.continues else text.rstrip()

    def _answer_so_far(self, text: str) -> tuple[str, str]:
        """Return the text and the reasoning. Until a mark is complete, it is not known which of them a word is."""
        processor = self.processor
        if not processor.thinks:
            return "" if processor.lead_in.startswith(text) else processor.answer_in(text)["text"], ""
        before, between = processor.around_reasoning
        if between in text:
            answer = processor.answer_in(text)
            return answer["text"], answer["reasoning"]
        return "", without_start_of([between], text[len(before) :]).strip() if text.startswith(before) else ""
