"""A conversation, as chat tools write it. Each function raises ValueError for one that cannot be used."""

import ast
import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from framework.data.formats.cells import as_flag, as_image, as_list, as_text, visible
from framework.tasks.language.processing.chat_template import IMAGE, Message

MAX_TURNS = 10_000
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text")
# NumPy prints no comma between the dicts of an array.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)|\}\s+\{""")
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "prompter": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant")
_ROLES |= dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool")
_ROLES |= {"function_call": "assistant"}  # In ShareGPT's layout, a turn whose text is a call.
_REASONING = ("reasoning_content", "thinking", "reasoning")
_AROUND_A_MARK = re.compile(rf"\n?{IMAGE}\n?")  # LLaVA's files set it on a line of its own; templates do that anew.

Images = list[str | bytes]


class UnknownRole(ValueError):
    pass


def as_messages(cell: Any, marks_images: bool) -> tuple[list[Message], Images, int]:
    """Return the messages, the images that they hold, and the number of parts that stand for an image."""
    turns = parsed(cell)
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
    """Read a cell that holds no image, one image, or a list of them."""
    if isinstance(cell, str):
        cell = (as_list(cell) if cell.lstrip().startswith("[") else None) or cell.strip().removeprefix("[]") or None
    return [] if cell is None else [_image(one) for one in (cell if isinstance(cell, list) else [cell])]


def as_options(tools: Any, variables: Any = None) -> dict[str, Any]:
    """What a row gives the template beside its messages: its `tools`, and TRL's `chat_template_kwargs`."""
    options = {} if variables in (None, "") else parsed(variables)
    if not isinstance(options, Mapping):
        raise ValueError("its chat_template_kwargs are no mapping of the template's variables")
    options = {str(name): value for name, value in options.items() if value is not None}
    listed = [] if tools in (None, "") else parsed(tools)
    schemas: list[Any] = list(map(parsed, listed)) if isinstance(listed, list) else [None]
    if not all(isinstance(own, Mapping) and ("name" in own or "function" in own) for own in schemas):
        raise ValueError('its tools must be a list such as [{"type": "function", "function": {"name": "..."}}]')
    if schemas:
        options["tools"] = [own if "function" in own else {"type": "function", "function": own} for own in schemas]
    return _json_data(options, "tools or chat_template_kwargs")


def _json_data(value: dict[str, Any], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(value)))
    except (TypeError, RecursionError):
        raise ValueError(f"its {name} hold something that JSON cannot") from None


def parsed(cell: Any) -> Any:
    """A table's cell holds them as JSON or, from pandas, as Python prints them."""
    if not isinstance(cell, str):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or "}, {", cell.strip()))
    return None


def turns_or_text(cell: Any) -> Any:
    """CSV holds a list of turns as text. Any other text stays as it is, even if it is JSON."""
    if not isinstance(cell, str) or not re.match(r"\s*\[\s*\{", cell) or not isinstance(turns := parsed(cell), list):
        return cell
    keys = turns[0].keys() if isinstance(turns[0], Mapping) else set()
    return turns if keys & {*_ROLE_KEYS} and keys & {*_CONTENT_KEYS, "tool_calls"} else cell


def _message(turn: Mapping[str, Any], slots: list[str | bytes | None], marks_images: bool) -> Message:
    named = next((turn[key] for key in _ROLE_KEYS if turn.get(key) is not None), None)
    if (role := _ROLES.get(visible(str(named)).lower())) is None:
        raise UnknownRole(f"it has the role {named!r:.40}" if named is not None else "a turn has no role")
    content = next((turn[key] for key in _CONTENT_KEYS if turn.get(key) is not None), None)
    calls = turn.get("tool_calls") or turn.get("function_call")
    if str(named).lower() == "function_call":
        calls, content = content, None
    if calls and role != "assistant":
        raise ValueError(f"a turn of the {role} has tool calls, which only the assistant makes")
    if content is None and not calls:
        raise ValueError(f"a turn of the {role} has no content")
    thoughts = [as_text(turn[key], key) for key in _REASONING if turn.get(key)][:1]
    if role == "tool" and not isinstance(content, str) and not _are_parts(content):
        text = json.dumps(_json_data({"": content}, "tool results")[""], ensure_ascii=False)
    elif isinstance(content, list):
        thoughts += [as_text(part.get("thinking") or part.get("text"), "thinking") for part in content if _thinks(part)]
        text = "".join(_part(part, slots) for part in content if not _thinks(part))
    else:
        text = as_content(content, "content", marks_images)
    given = next((turn[key] for key in ("weight", "train", "training") if turn.get(key) is not None), 1)
    if (is_scored := as_flag(given)) is None:
        raise ValueError(f"a turn has the weight {given!r:.20}, and can only be scored (1) or not (0)")
    message: Message = {"role": role, "content": text}
    if "".join(thoughts).strip():
        message["reasoning_content"] = "".join(thoughts)
    if calls:
        listed = parsed(calls)
        message["tool_calls"] = list(map(_call, listed if isinstance(listed, list) else [listed]))
        if not message["tool_calls"]:
            del message["tool_calls"]
    if role == "tool":
        message |= {key: as_text(turn[key], key) for key in ("name", "tool_call_id") if turn.get(key)}
    return message if is_scored else message | {"weight": 0}


def _call(given: Any) -> dict[str, Any]:
    """Return a tool call as transformers' templates take it. OpenAI's files hold the arguments as JSON text."""
    function = given.get("function") or given if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError('a tool call must be such as {"function": {"name": "...", "arguments": {...}}}')
    arguments = parsed(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of its call of {function['name']:.40} are no JSON object")
    own = {"name": function["name"], "arguments": _json_data(dict(arguments), "tool calls")}
    return ({"id": as_text(given["id"], "id")} if given.get("id") else {}) | {"type": "function", "function": own}


def _are_parts(content: Any) -> bool:
    kinds = ("text", "image", "image_url")
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(part, Mapping) and part.get("type") in kinds for part in content)


def _thinks(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("thinking", "reasoning")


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
