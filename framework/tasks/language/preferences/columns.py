"""From a user's records to pairs of replies, in each of TRL's layouts."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, Literal

from framework.data.annotations.columns import FIRST_ROWS, candidate_names, match_columns
from framework.data.checks.problems import Kind, Problems
from framework.data.formats.layout import Layout, Records
from framework.errors import abridge
from framework.tasks.language.data.columns import ChatColumns, Conversation, Record
from framework.tasks.language.processing.chat_template import Message
from framework.tasks.language.processing.messages import Images, as_content, as_messages, turns_or_text

PairRole = Literal[
    "id", "system", "history", "prompt", "input", "chosen", "rejected", "image", "images", "split", "tools",
    "template_options",
]  # fmt: skip
REPLIES = ("chosen", "rejected")

_USUAL_NAMES: dict[str, tuple[str, ...]] = {
    "id": ("id",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question", "query", "conversations", "messages"),
    "input": ("input", "context"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "image": ("images", "image", "img", "image_path", "file_name", "filename"),
    "split": ("split",),
    "tools": ("tools", "functions"),
    "template_options": ("chat_template_kwargs",),
}
_TO_THE_LAST_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)

MISSING_COLUMN = Kind("Missing columns", "Name yours as in dataset.columns.chosen=better, .rejected and .prompt.")
UNREAD_PROMPT = Kind(
    "Pairs that seem to have their prompt in another column",
    "Name it in dataset.columns.prompt, or set that to null if both texts begin with their prompt.",
)


class PairColumns(ChatColumns):
    """A pair is a conversation whose last turn also holds both `replies`, each as a list of turns.

    With `plain_end`, texts continue each other as they are, and a reply may end with that token already.
    """

    def __init__(
        self, named: Mapping[Any, str | None], reads_images: bool, needs_replies: bool, plain_end: str | None = None
    ) -> None:
        super().__init__({**named, "label": None}, reads_images)
        self._candidates = candidate_names(_USUAL_NAMES, self._named)
        self._needs_replies, self._plain_end = needs_replies, plain_end

    def find(self, names: Iterable[str]) -> dict[str, str]:
        found = match_columns(self._candidates, names)[1]
        if "prompt" not in found and "input" in found:
            found["prompt"] = found.pop("input")
        return found

    def is_plain_text(self, record: Record) -> bool:
        """Whether the replies go on from the prompt, as " blue." does from "The sky is", and do not answer it."""
        cells = {role: record[name] for role, name in self.find(record).items() if record[name]}
        prompt, *replies = texts = [_turns_or_text(cells.get(role, "")) for role in ("prompt", *REPLIES)]
        if not all(isinstance(text, str) for text in texts) or cells.keys() & {"system", "history", "tools"}:
            return False
        return not prompt or prompt[-1].isspace() or all(reply[:1].isspace() for reply in replies)

    def conversations(self, records: Records, layout: Layout, problems: Problems) -> Iterator[Conversation]:
        first = list(islice(records, FIRST_ROWS))
        if name := self._unread_prompt([record for _, record in first]):
            problems.add(UNREAD_PROMPT, layout.origin.name, f"the replies begin alike whatever '{name}' says")
            return
        yield from super().conversations(chain(first, records), layout, problems)

    def _unread_prompt(self, records: list[Record]) -> str | None:
        """Replies that all begin with "Answer:" would pass for texts with that as their implicit prompt."""
        found = self.find(records[0]) if records else {}
        if "prompt" in self._named or found.keys() & {"prompt", "image"} or not found.keys() >= set(REPLIES):
            return None
        pairs = [[_turns_or_text(record.get(found[role])) for role in REPLIES] for record in records]
        if not all(isinstance(text, str) for pair in pairs for text in pair):
            return None
        openings = {opening and opening[0] for opening in (_shared_opening(*pair) for pair in pairs)}
        for name in [name for name in records[0] if name not in found.values()]:
            sentences = {text for record in records if isinstance(text := record.get(name), str) and " " in text}
            if any(openings) and len(sentences) > 2 * len(openings):
                return name
        return None

    def _has_columns(self, names: list[str], layout: Layout, problems: Problems) -> bool:
        found = self.find(names)
        layout.columns = {role: [name] for role, name in found.items()}
        layout.unread = [name for name in names if name not in found.values()]
        needed = [role for role, name in self._named.items() if name and role not in (*REPLIES, "split")]
        if self._needs_replies or not found.keys() & {"prompt", "image"}:
            needed += REPLIES
        for role in (missing := [role for role in needed if role not in found]):
            problem = f"no '{self._named.get(role) or role}', only {abridge(names)}"
            problems.add(MISSING_COLUMN, layout.origin.name, problem)
        return not missing

    def _read(self, cells: Record) -> tuple[list[list[Message]], Images, int]:
        cells = {role: _turns_or_text(cell) if role in ("prompt", *REPLIES) else cell for role, cell in cells.items()}
        if missing := [role for role in REPLIES if role not in cells]:
            if self._needs_replies:
                raise ValueError(f"it has no {missing[0]} reply")
            return super()._read(cells)
        prompt, replies = self._divided(cells.get("prompt"), cells["chosen"], cells["rejected"], "image" in cells)
        (messages,), images, parts = super()._read({**cells, "prompt": prompt})
        if messages[-1]["role"] == "assistant":
            raise ValueError("its prompt ends with a turn of the assistant, so there is nothing to reply to")
        history = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages]
        turns = list(map(self._turns, REPLIES, replies))
        return [[*history, turns[0][-1] | {"replies": turns}]], images, parts

    def _divided(self, prompt: Any, chosen: Any, rejected: Any, has_images: bool) -> tuple[Any, list[Any]]:
        """Take the prompt out of replies that begin with it."""
        if isinstance(chosen, list) and isinstance(rejected, list):
            first, second = (as_messages(turns, self._reads_images)[0] for turns in (chosen, rejected))
            if first[0]["role"] == second[0]["role"] == "assistant" and (prompt or has_images):
                return prompt, [chosen, rejected]
            same = next((n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
            starts = [n for n, turn in enumerate(first[: len(second)]) if n and turn["role"] == "assistant"]
            if not (starts := [n for n in starts if same is None or n <= same]):
                raise ValueError("its chosen and rejected turns do not begin with the same prompt")
            return chosen[: starts[-1]], [chosen[starts[-1] :], rejected[starts[-1] :]]
        if prompt or has_images or not (isinstance(chosen, str) and isinstance(rejected, str)):
            return prompt, [chosen, rejected]
        if self._plain_end is None:
            raise ValueError("it has no prompt. If both texts begin with it, set dataset.plain_text=true")
        if not (found := _shared_opening(chosen, rejected)):
            raise ValueError("it has no prompt (dataset.columns.prompt), and its two texts do not begin alike")
        return found[0], [chosen[found.end() :], rejected[found.end() :]]

    def _turns(self, role: str, reply: Any) -> list[Message]:
        if not isinstance(reply, list):
            text = as_content(reply, f"{role} reply", False)
            if self._plain_end and text.rstrip().endswith(self._plain_end):
                text = text.rstrip().removesuffix(self._plain_end)
            return [{"role": "assistant", "content": text}]
        turns, _, images = as_messages(reply, self._reads_images)
        if images:
            raise ValueError(f"its {role} reply has an image, which only a prompt can have")
        if turns[0]["role"] != "assistant" or turns[-1]["role"] != "assistant":
            raise ValueError(f"its {role} reply must begin and end with a turn of the assistant")
        return turns


def _shared_opening(chosen: str, rejected: str) -> re.Match[str] | None:
    return _TO_THE_LAST_WORD.match(os.path.commonprefix([chosen, rejected]))  # noqa: RUF071 - These are texts.


def _turns_or_text(cell: Any) -> Any:
    """ShareGPT's layout has a reply as one turn."""
    return [cell] if isinstance(cell, Mapping) else turns_or_text(cell)
