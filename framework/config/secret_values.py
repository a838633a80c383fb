"""The secrets among a config's values. A run stores the interpolation that gives each, and hashes neither."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel

from framework.errors import SettingError
from framework.utils.secrets import HIDDEN, Span, hide_spans, is_secret_variable, masked, secret_spans

_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
_SHORTEST_PART = 6  # A shorter value may stand inside another text by chance.
_UNMISTAKABLE = 12  # A password such as "postgres" may also be a user's or a folder's name.


class Secret(BaseModel):
    """One text of the config that holds secrets."""

    stored: str  # As YAML holds it: with ${oc.env:NAME} for what a variable gave, and *** for the rest.
    masked: str  # With *** for each secret.
    parts: list[str]  # The secrets themselves.
    is_typed: bool  # Whether one of them has no variable.


def variables_in(text: str) -> set[str]:
    return set(_VARIABLE.findall(text))


def find_secrets(values: Mapping[str, Any], variables: Collection[str]) -> dict[str, Secret]:
    """Return the secrets by dotted key. `variables` names the environment variables that the config reads."""
    read = {name: value for name in sorted(variables) if (value := os.environ.get(name))}
    texts, found = dict(texts_in({name: value for name, value in values.items() if name != "env"})), {}
    named = {text for key, text in texts.items() if len(text) >= _UNMISTAKABLE and masked(key, text) == HIDDEN}
    for key, text in texts.items():
        spans = secret_spans(key, text)
        for secret in sorted(named):  # Another key may repeat it, as in "Bearer ${api_key}".
            spans += _places_of(secret, text)
        for name, value in read.items():
            if is_secret_variable(name) and (len(value) >= _SHORTEST_PART or value == text):
                spans += _places_of(value, text)
        if spans:
            found[key] = _secret(text, sorted(set(spans)), read)
    return found


def refuse_left_out(secrets: Mapping[str, Secret]) -> None:
    for key, secret in secrets.items():
        if HIDDEN in secret.parts:
            raise SettingError(
                key,
                f"has {HIDDEN} for a secret, which a run does not store. Give it again, as {key}=...\n"
                "A secret that the config reads as ${oc.env:NAME} is read from there at each start.",
            )


def restored(key: str, stored: str) -> str:
    """The text that a `Secret.stored` stands for here."""
    try:
        return str(OmegaConf.create({"text": stored}).text)
    except OmegaConfBaseException:
        raise SettingError(key, f"needs the variables {', '.join(sorted(variables_in(stored)))}. Set them.") from None


def escaped(text: str) -> str:
    """Text that holds `${` stays text when the file is read again."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _secret(text: str, spans: list[Span], read: Mapping[str, str]) -> Secret:
    parts = [text[start:end] for start, end in spans]
    # A shell or a script may have put in a variable's value itself.
    unread = {name: value for name, value in sorted(os.environ.items()) if value in parts and is_secret_variable(name)}
    replaced: dict[Span, str] = {}
    for name, value in sorted([*read.items(), *unread.items()], key=lambda item: -len(item[1])):
        for place in _places_of(value, text) if name.isidentifier() else ():
            if any(_holds(place, span) for span in spans) and not any(_overlap(place, own) for own in replaced):
                replaced[place] = f"${{oc.env:{name}}}"
    typed = [span for span in spans if not any(_holds(place, span) for place in replaced)]
    replaced = {place: name for place, name in replaced.items() if not any(_overlap(place, span) for span in typed)}
    stored, position = "", 0
    for (start, end), stand_in in sorted((dict.fromkeys(typed, HIDDEN) | replaced).items()):
        if start >= position:
            stored += escaped(text[position:start]) + stand_in
        position = max(position, end)
    stored += escaped(text[position:])
    return Secret(stored=stored, masked=hide_spans(text, spans), parts=parts, is_typed=bool(typed))


def _places_of(value: str, text: str) -> list[Span]:
    return [found.span() for found in re.finditer(re.escape(value), text)]


def _holds(outer: Span, inner: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _overlap(first: Span, second: Span) -> bool:
    return first[0] < second[1] and second[0] < first[1]


def texts_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text at any depth, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from texts_in(item, f"{key}.{name}" if key else str(name))
