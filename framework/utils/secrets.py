"""What counts as a secret, and keeping it out of files, hashes, messages, trackers and reports.

A secret is a URL's password or signature, or a text under a key or a variable that is named like one.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"

Span = tuple[int, int]

_SECRET_VARIABLE = re.compile(
    r"(^|_)(TOKEN|SECRET|PASS|PASSWD|PASSWORD|PASSPHRASE|CREDENTIALS?|AUTH|KEY|APIKEY|PAT|SAS|SIGNATURE)(_|$)"
    r"|CONNECTION_STRING|PGPASSWORD"
)
_OTHER_VARIABLE = re.compile(r"(^|_)((OUTPUT|TARGET|INPUT|LABEL|TEXT|IMAGE|GROUP)_KEY|(PAD|BOS|EOS|UNK|MASK)_TOKEN)$")
# `pad_token` and `output_key` are none, so tokens and keys are known by the word before them.
_SECRET_KEY = re.compile(
    r"token|auth|pwd|.*(password|passwd|passphrase|secret|credentials?|authorization|connection_?string"
    r"|(api|access|secret|account|private|signing|encryption|subscription|license)_?key"
    r"|(auth|access|api|hf|hub|session|sas|bearer|refresh|security|secret|private|github|gitlab|wandb)_?token)"
)
_WORD = re.compile(r"[A-Za-z]{1,9}|\[\w+\]|<.+>")  # As in `token: cls`, `token: anon` or `token: "[MASK]"`.
_OF_USERS_NAMES = ("columns", "kinds", "splits", "weights", "inputs", "outputs", "init_mapping")  # Maps by column.
_SHORTEST = 6  # A variable such as USE_AUTH=true holds none.
_URL_LOGIN = re.compile(r"(\w+)://([^/\s?]+)@")
_WEB_QUERY = re.compile(r"https?://[^\s?]+\?([^\s'\"#]+)")
_ANY_LOGIN, _ANY_QUERY = re.compile(r"(?<=://)[^/\s?]+(?=@)"), re.compile(r"(://[^\s?]+\?)[^\s=]+=[^\s'\"]*")
# S3, CloudFront and Google sign with these, and so do plain tokens.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|.*(signature|token|secret|password|api_?key|accesskeyid)|googleaccessid|key-pair-id|sig"
)
_TERMS = re.compile(r"policy|expires")  # Beside a signature only.
_AZURE_SIGNING = re.compile(r"s(e|t|p|v|r|s|rt|pr|ip|i|dd)|sk(oid|tid|t|e|s|v)")  # Beside `sig` only.

_known: list[str] = []  # These are the secrets of the runs in this process.


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_VARIABLE.search(name.upper())) and not _OTHER_VARIABLE.search(name.upper())


def _is_named_secret(key: str, text: str) -> bool:
    """Judge by the last name in a dotted key. A list's items go by the list's name."""
    *parents, name = [part for part in key.lower().replace("-", "_").split(".") if not part.isdigit()] or [""]
    if name == "token" and _WORD.fullmatch(text):
        return False
    return bool(_SECRET_KEY.fullmatch(name)) and not (parents and parents[-1] in _OF_USERS_NAMES)


def signing(pairs: Sequence[str]) -> list[bool]:
    """Say of each NAME=VALUE of a URL's query whether it only gives access, and does not choose the file."""
    names = [unquote(pair.partition("=")[0]).lower() for pair in pairs]
    patterns = [_SIGNING]
    if any(_SIGNING.fullmatch(name) for name in names):
        patterns.append(_TERMS)
    if "sig" in names:
        patterns.append(_AZURE_SIGNING)
    return [any(pattern.fullmatch(name) for pattern in patterns) for name in names]


def secret_spans(key: str, text: str) -> list[Span]:
    """Find where the text under a dotted key holds secrets, by the key's name and by their place in URLs."""
    if _is_named_secret(key, text):
        return [(0, len(text))] if text else []
    spans = []
    for login in _URL_LOGIN.finditer(text):
        user, colon, _ = login[2].partition(":")
        if colon:
            spans.append((login.start(2) + len(user) + 1, login.end(2)))
        elif login[1] in ("http", "https"):  # A token. Elsewhere it is a user, or Azure's container.
            spans.append(login.span(2))
    for query in _WEB_QUERY.finditer(text):
        pairs = list(re.finditer(r"([^&=]+)=([^&]*)", query[1]))
        for pair, signs in zip(pairs, signing([pair[0] for pair in pairs]), strict=True):
            if signs:
                spans.append((query.start(1) + pair.start(2), query.start(1) + pair.end(2)))
    return [(start, end) for start, end in spans if start < end]


def hide_spans(text: str, spans: Iterable[Span]) -> str:
    kept, position = "", 0
    for start, end in sorted(spans):
        if start >= position:
            kept += text[position:start] + HIDDEN
        position = max(position, end)
    return kept + text[position:]


def masked(key: str, value: Any) -> Any:
    """Hide a value's secrets and nothing else. The result is the same whatever they are, in any environment."""
    if isinstance(value, Mapping):
        return {name: masked(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [masked(key, item) for item in value]
    return hide_spans(value, secret_spans(key, value)) if isinstance(value, str) else value


def masked_word(word: str) -> str:
    """Hide the secrets in a word of a command, such as KEY=VALUE. The name of a variable is no secret."""
    key, equals, value = word.partition("=")
    if "${oc.env:" in word:
        return word
    return f"{key}={masked(key.lstrip('+-'), value)}" if equals and "://" not in key else str(masked("", word))


@contextmanager
def hiding(secrets: Iterable[str]) -> Iterator[None]:
    """Make `redact` hide these secrets too, until the block ends."""
    before = list(_known)
    _known.extend(secrets)
    try:
        yield
    finally:
        _known[:] = before


def without_known(text: str) -> str:
    """Hide every secret of the run or the environment in a text."""
    for secret in _long_secrets():
        text = text.replace(secret, HIDDEN)
    return text


def redact(text: str) -> str:
    """Hide the secrets, and any URL's login and query, in a message that is stored or sent."""
    return _ANY_QUERY.sub(rf"\1{HIDDEN}", _ANY_LOGIN.sub(HIDDEN, without_known(text)))


def keys_with_secrets(settings: Mapping[str, Any]) -> list[str]:
    """Name the keys that hold a secret. A run records them, since its report may be made without the variables."""
    secrets = _long_secrets()
    return [key for key, value in settings.items() if any(secret in repr(value) for secret in secrets)]


def without_secrets(settings: Mapping[str, Any], recorded: Collection[str] = ()) -> dict[str, Any]:
    """Flat settings, for others to see."""
    return {key: HIDDEN if key in recorded else _cleaned(key, value) for key, value in settings.items()}


def _cleaned(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _cleaned(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(key, item) for item in value]
    if isinstance(value, str):
        return HIDDEN if _is_named_secret(key, value) else redact(value)
    return value


def _long_secrets() -> list[str]:
    """The longest first, as one may hold another."""
    values = [*_known, *(value for name, value in os.environ.items() if is_secret_variable(name))]
    return sorted((value for value in values if len(value) >= _SHORTEST), key=len, reverse=True)
