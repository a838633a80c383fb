"""What one cell means. Each function raises ValueError for a cell that cannot be used."""

import ast
import json
import math
import re
import unicodedata
from contextlib import suppress
from typing import Any, cast

from framework.data.builder import SPLIT_NAMES
from framework.data.formats.layout import File, Stored
from framework.data.formats.lines import MAX_ROW

# What R, Excel, NumPy, pandas and databases write for no value. 'None' is too often a class to be among them.
NO_VALUE = frozenset(
    {"NA", "N/A", "n/a", "#N/A", "<NA>", "nan", "NaN", "NULL", "null", "\\N", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?"}
)
# They come with text that is copied from a page, and show nowhere. Joiners stay: they change emoji and Persian.
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")
_WRAPPED = re.compile(r"(?:tensor|array|set|c)\((.*?)(?:, dtype=[^()]*)?\)|[({](.*)[)}]", re.DOTALL)
_LITERALS = re.compile(r"""['"]|[-\d.,\s]*$""")
_ELEMENT = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,\[\]]+""")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")


def visible(text: str) -> str:
    return (text if text.isascii() else unicodedata.normalize("NFC", _INVISIBLE.sub("", text))).strip()


def filled(value: Any, role: str) -> str:
    if not (text := as_text(value, role).strip()):
        raise ValueError(f"its {role} is empty")
    return text


def as_id(value: Any) -> str | int:
    return value if type(value) is int else filled(value, "id")


def as_image(value: Any) -> str | bytes:
    return cast(str | bytes, as_file(value, "image"))


def as_file(value: Any, role: str) -> File:
    if isinstance(value, dict):  # As Hugging Face's datasets store one.
        value = value.get("bytes") or value.get("path")
    return value if isinstance(value, bytes | Stored) else filled(value, role)


def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", visible(name).casefold())


def as_text(value: Any, role: str = "text") -> str:
    if isinstance(value, str):
        if len(value) > MAX_ROW:
            raise ValueError(f"its {role} has over {MAX_ROW:,} characters")
        if not value.isascii():
            _refuse_half_characters(value, role)
        return value
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"its {role} is a {type(value).__name__}, and must be one piece of text")
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


def as_label(value: Any) -> str:
    """1, 1.0 and "1" are one label, as tools that write tables turn each into the others."""
    name = str(value).lower() if isinstance(value, bool) else visible(as_text(value, "label"))
    return name[:-2] if name.endswith(".0") and name[:-2].lstrip("-").isdigit() else name


def as_flag(value: Any) -> bool | None:
    """Read a cell as true or false, or return None if it is neither."""
    text = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    if re.fullmatch(r"[01](\.0*(e\+0+)?)?", text):
        return text[0] == "1"
    return {"true": True, "false": False}.get(text)


def as_split(value: Any) -> str:
    if (name := as_text(value, "split").strip().lower()) not in SPLIT_NAMES:
        raise ValueError(f"its split is '{name}', not train, val or test; dataset.columns.split=null ignores that")
    return SPLIT_NAMES[name]


def as_list(text: str) -> list[Any] | None:
    """A list as JSON, Python, NumPy, torch or R prints it. None for other text."""
    text = text.strip()
    wrapped = _WRAPPED.fullmatch(text)
    if wrapped and _LITERALS.match(inner := (wrapped[1] or wrapped[2] or "").strip("[]")):
        text = f"[{inner}]"
    if not text.startswith("["):
        return None
    with suppress(ValueError, RecursionError):
        return list(json.loads(text, parse_float=str))
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        # NumPy prints no commas, without which Python would read ['a' 'b'] as one text.
        with_commas = ",".join(_ELEMENT.findall(_NUMPY_SCALAR.sub(r"\1", text)))
        values = ast.literal_eval(text if "{" in text else f"[{with_commas}]")
        if text.endswith("]") and ... not in values:
            return list(values)
    raise ValueError(f'{text:.60} is not a whole list such as ["a", "b"]')


def _refuse_half_characters(text: str, role: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise ValueError(f"its {role} has half of a character, {half}, as where an emoji was cut in two") from None
