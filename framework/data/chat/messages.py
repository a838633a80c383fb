"""A conversation, as chat tools write it. Each function raises ValueError for one that cannot be used."""

import ast
import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from framework.data.processors.chat_template import IMAGE, Message
from framework.data.tables.cells import as_flag, as_image, as_list, as_text, visible

MAX_TURNS = 10_000
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "prompter": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant")
_ROLES |= {"tool": "tool", "observation": "tool"}
_AROUND_A_MARK = re.compile(rf"\n?{IMAGE}\n?")  # LLaVA's files set it on a line of its own; templates do that anew.

Images = list[str | bytes]


class UnknownRole(ValueError):
    pass


def as_messages(cell: Any, marks_images: bool) -> tuple[list[Message], Images, int]:
    """Also the images that the messages hold themselves, and the number of parts that stand for one."""
    turns = _parsed(cell)
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, Mapping) for turn in turns):
        raise ValueError('its messages must be a list such as [{"role": "user", "content": "..."}]')
    if len(turns) > MAX_TURNS:
        raise ValueError(f"it has over {MAX_TURNS:,} turns")
    slots: list[str | bytes | None] = []
    messages = [
        _message({str(key).lower(): value for key, value in turn.items()}, slots, marks_images) for turn in turns
    ]
    return messages, [image for image in slots if image], len(slots)


def as_content(cell: Any, role: str, marks_images: bool) -> str:
    text = as_text(cell, role)
    return _AROUND_A_MARK.sub(IMAGE, text) if marks_images else text


def as_images(cell: Any) -> Images:
    """None, one, or a list."""
    if isinstance(cell, str):
        cell = (as_list(cell) if cell.lstrip().startswith("[") else None) or cell.strip().removeprefix("[]") or None
    return [] if cell is None else [_image(one) for one in (cell if isinstance(cell, list) else [cell])]


def _parsed(cell: Any) -> Any:
    """A table's cell holds them as JSON or, from pandas, as Python prints them."""
    if not isinstance(cell, str):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        return ast.literal_eval(cell.strip().replace("}\n {", "}, {"))  # NumPy prints no commas.
    return None


def _message(turn: Mapping[str, Any], slots: list[str | bytes | None], marks_images: bool) -> Message:
    named = next((turn[key] for key in ("role", "from", "speaker") if turn.get(key) is not None), None)
    if (role := _ROLES.get(visible(str(named)).lower())) is None:
        raise UnknownRole(f"it has the role {named!r:.40}" if named is not None else "a turn has no role")
    if turn.get("tool_calls") or turn.get("function_call"):
        raise ValueError("its tool calls would be lost. Write them into the turn's content")
    content = next((turn[key] for key in ("content", "value", "text") if turn.get(key) is not None), None)
    if content is None:
        raise ValueError(f"a turn of the {role} has no content")
    if isinstance(content, list):
        text = "".join(_part(part, slots) for part in content)
    else:
        text = as_content(content, "content", marks_images)
    given = next((turn[key] for key in ("weight", "train", "training") if turn.get(key) is not None), 1)
    if (is_scored := as_flag(given)) is None:
        raise ValueError(f"a turn has the weight {given!r:.20}, and can only be scored (1) or not (0)")
    thoughts = {"reasoning_content": as_text(turn["reasoning_content"])} if turn.get("reasoning_content") else {}
    return {"role": role, "content": text} | thoughts | ({} if is_scored else {"weight": 0})


def _part(part: Any, slots: list[str | bytes | None]) -> str:
    if not isinstance(part, Mapping):
        return as_text(part, "content")
    if (kind := part.get("type") or "text") == "text":
        return as_text(part.get("text"), "content")
    if kind not in ("image", "image_url"):
        raise ValueError(f"it has a part of the type {kind!r:.40}, and only text and image are read")
    source = next((part[key] for key in ("image", "path", "url", "image_url") if part.get(key)), None)
    slots.append(source and _image(source))
    return IMAGE


def _image(cell: Any) -> str | bytes:
    image = as_image(cell["url"] if isinstance(cell, Mapping) and "url" in cell else cell)
    if isinstance(image, str) and (inline := re.match(r"data:image/[\w.+-]+;base64,", image)):
        return base64.b64decode(image[inline.end() :])
    return image
