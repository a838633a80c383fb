"""Keeping passwords and tokens out of what leaves a run folder: trackers and reports."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

HIDDEN = "***"

_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASS|PASSWD|PASSWORD|CREDENTIALS?|AUTH|KEY|APIKEY|PAT)(_|$)")
_SECRET_KEY = re.compile(
    r"(^|\.)token$|(password|passwd|secret|credentials?|authorization|(api|access|secret)_?key"
    r"|(auth|access|api|hf|session)_token)$"
)
_SHORTEST = 6  # A variable such as USE_AUTH=true holds none.
_URL_LOGIN, _URL_QUERY = re.compile(r"(?<=://)[^/\s@]+(?=@)"), re.compile(r"(://[^\s?]+\?)[^\s=]+=[^\s'\"]*")


def keys_with_secrets(settings: Mapping[str, Any]) -> list[str]:
    """Of flat settings. A run records them, since its report may be made where the variables are not set."""
    secrets = _from_environment()
    return [key for key, value in settings.items() if any(secret in repr(value) for secret in secrets)]


def without_secrets(settings: Mapping[str, Any], recorded: Collection[str] = ()) -> dict[str, Any]:
    return {key: HIDDEN if key in recorded else _cleaned(key, value) for key, value in settings.items()}


def redact(text: str) -> str:
    for secret in _from_environment():
        text = text.replace(secret, HIDDEN)
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, text))


def _cleaned(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _cleaned(str(name), item) for name, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(key, item) for item in value]
    if isinstance(value, str):
        return HIDDEN if _SECRET_KEY.search(key.lower()) else redact(value)
    return value


def _from_environment() -> list[str]:
    """The longest first, as one may hold another."""
    values = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name.upper()))
    return sorted((value for value in values if len(value) >= _SHORTEST), key=len, reverse=True)
