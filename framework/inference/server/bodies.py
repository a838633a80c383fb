"""A request's body: reading it within the limits, and parsing it as JSON or a form."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator
from typing import Any
from urllib.parse import parse_qsl

from fastapi import HTTPException, Request
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from framework.errors import DataError
from framework.inference.server import limits
from framework.inference.server.limits import Admission, Place

_MOST_VALUES = 2_000_000  # Python's parser lets no other thread run, so what it gets must be quick to parse.
_MOST_FIELDS = 4096
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


async def read_body(request: Request, admission: Admission, place: Place) -> bytes:
    admission.refuse_large(int(request.headers.get("content-length", 0)))
    body, chunks = bytearray(), request.stream()
    while True:
        try:
            async with asyncio.timeout(limits.SILENT_SECONDS):
                body += await anext(chunks)
        except StopAsyncIteration:
            return bytes(body)
        except TimeoutError:
            message = f"The request's body stalled for {limits.SILENT_SECONDS:g} s."
            raise HTTPException(408, message, {"Connection": "close"}) from None
        except ClientDisconnect:
            raise HTTPException(400, "The request was cut short.") from None
        admission.count_bytes(place, len(body))


def parse_body(request: Request, body: bytes) -> Any:
    """Parse a body, in a thread of its own. `curl -d` calls JSON a form, so the content decides."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_form = kind == "application/x-www-form-urlencoded" and not body.lstrip().startswith((b"{", b"["))
    if is_form and body.count(b"&") >= _MOST_FIELDS:
        raise HTTPException(413, f"The form has over {_MOST_FIELDS:,} fields.")
    if is_form or kind == "multipart/form-data":
        return asyncio.run(_form(request.headers, body, has_parts=not is_form))
    try:
        return parse_json(body.decode(json.detect_encoding(body)))
    except (ValueError, RecursionError) as error:
        raise DataError(f"The request is neither JSON nor a form: {error}.") from None


def parse_json(text: str) -> Any:
    if sum(map(text.count, ",:")) + 4 * sum(map(text.count, "[{")) > _MOST_VALUES:  # A list costs what four numbers do.
        raise HTTPException(413, f"The request's JSON holds more than about {_MOST_VALUES:,} values. Send fewer.")
    given = json.loads(text)
    if _SURROGATE.search(text):
        json.dumps(given, ensure_ascii=False).encode()  # JSON can spell half a character, which is no text.
    return given


class _PartsInMemory(MultiPartParser):
    spool_max_size = 0  # Starlette would put a large upload on a disk, which may be full.


async def _form(headers: Headers, body: bytes, has_parts: bool) -> dict[str, Any]:
    async def replay() -> AsyncGenerator[bytes, None]:
        yield body

    parser = _PartsInMemory(headers, replay(), max_fields=_MOST_FIELDS, max_part_size=len(body))
    try:
        given = (await parser.parse()).multi_items() if has_parts else parse_qsl(body.decode(), keep_blank_values=True)
    except (MultiPartException, ValueError) as error:
        raise DataError(f"The form cannot be read: {error!s:.200}") from None
    fields: dict[str, list[Any]] = {}
    for name, value in given:
        fields.setdefault(name, []).append(value.file.read() if isinstance(value, UploadFile) else value)
    if twice := [name for name, values in fields.items() if len(values) > 1 and name != "images"]:
        raise DataError(f"{twice[0]!r:.60} is given twice. A form holds one sample; for several, send a JSON list.")
    return {name: values if name == "images" else values[0] for name, values in fields.items()}
