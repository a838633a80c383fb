"""The routes: /predict, /health, and FastAPI's /docs and /openapi.json."""

import asyncio
import json
import traceback
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect

from framework.errors import ConfigError, DataError, LockstepError
from framework.inference.model import TrainedModel
from framework.inference.server.batcher import Batcher
from framework.inference.server.inputs import FILE_KINDS, Kind, input_kinds, read_sample
from framework.inference.writing import generation_settings
from framework.utils.console import log
from framework.utils.devices import is_out_of_memory
from framework.utils.files import to_json

MOST_SAMPLES = 1024  # In one request.
_MOST_WAITING = 4 * MOST_SAMPLES


def create_app(model: TrainedModel, batch_size: int, max_mb: int, generation: Mapping[str, Any]) -> FastAPI:
    kinds = {task: input_kinds(model, task) for task in model.info.get("tasks") or [None]}
    if not any(kinds.values()):
        raise ConfigError("The model's dataset saved no processors(), so nothing says what a request must hold.")
    if generation and not model._generation:
        raise ConfigError("generation is for a model that writes text, and this one does not.")
    if generation:
        generation_settings(model._generation, generation)
    batcher = Batcher(lambda samples, task: model.predict_batch(samples, task, generation), batch_size)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        batcher.close()

    app = FastAPI(title=f"{type(model.module).__name__}, trained with Lockstep", lifespan=lifespan, redoc_url=None)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "waiting": len(batcher)}

    @app.post("/predict", openapi_extra=_request_schema(kinds))
    async def predict(request: Request, task: str | None = None) -> Response:
        """One sample, or a JSON list of them. In JSON, a file is its content in base64."""
        try:
            model._processors_of(task)
            given = await _parsed(request, await _body(request, max_mb))
            samples = [read_sample(one, kinds[task]) for one in _listed(given)]
            if len(batcher) + len(samples) > _MOST_WAITING:
                raise HTTPException(429, f"{len(batcher):,} samples are waiting. Try again later.")
            rows = await asyncio.gather(*(batcher.submit(sample, task) for sample in samples), return_exceptions=True)
        except LockstepError as error:
            raise HTTPException(400, _encodable(str(error))) from None
        for number, row in enumerate(rows):
            if isinstance(row, BaseException):
                raise _refusal(row, f"Sample {number}: " * isinstance(given, list))
        return Response(
            _encodable(to_json(rows if isinstance(given, list) else rows[0])), media_type="application/json"
        )

    return app


async def _body(request: Request, max_mb: int) -> bytes:
    body, too_large = bytearray(), HTTPException(413, f"The request is larger than {max_mb} MB (--max-mb).")
    if int(request.headers.get("content-length", 0)) > max_mb * 2**20:
        raise too_large
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_mb * 2**20:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "The request was cut short.") from None
    return bytes(body)


async def _parsed(request: Request, body: bytes) -> Any:
    """`curl -d` calls JSON a form, so the content decides."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_form = kind == "application/x-www-form-urlencoded" and not body.lstrip().startswith((b"{", b"["))
    if kind != "multipart/form-data" and not is_form:
        try:
            given = json.loads(body)
            json.dumps(given, ensure_ascii=False).encode()  # JSON can spell half a character, which is no text.
        except (ValueError, RecursionError) as error:
            raise DataError(f"The request is neither JSON nor a form: {error}.") from None
        return given

    async def replay() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    fields: dict[str, list[Any]] = {}
    async with Request(request.scope, replay).form(max_part_size=len(body)) as form:
        for name, value in form.multi_items():
            fields.setdefault(name, []).append(await value.read() if isinstance(value, UploadFile) else value)
    for name in (name for name, values in fields.items() if len(values) > 1 and name != "images"):
        raise DataError(f"{name!r:.60} is given twice. A form holds one sample; for several, send a JSON list.")
    return {name: values if name == "images" else values[0] for name, values in fields.items()}


def _listed(given: Any) -> list[Any]:
    if isinstance(given, list) and len(given) > MOST_SAMPLES:
        raise HTTPException(413, f"The request has {len(given):,} samples, and may have {MOST_SAMPLES:,}.")
    return given if isinstance(given, list) else [given]


def _refusal(error: BaseException, prefix: str) -> HTTPException:
    """A model of the user's may refuse an input with any exception."""
    if isinstance(error, LockstepError):
        return HTTPException(400, _encodable(f"{prefix}{error}"))
    log.warning(f"The model failed on a request.\n{''.join(traceback.format_exception(error))}")
    cause = _encodable(f"{prefix}The model failed on this input: {type(error).__name__}: {error!s:.200}")
    return HTTPException(503 if isinstance(error, MemoryError) or is_out_of_memory(error) else 422, cause)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _request_schema(kinds: Mapping[str | None, Mapping[str, Kind]]) -> dict[str, Any]:
    def schema(file: dict[str, str]) -> dict[str, Any]:
        def of(kind: Kind) -> dict[str, Any]:
            if kind in FILE_KINDS:
                return {"type": "array", "items": file} if kind == "images" else file
            types = {"text": "string", "cell": ["string", "number", "null"]}
            return {"type": types[kind]} if kind in types else {"type": "array", "items": {}}

        return {
            "type": "object",
            "properties": {name: of(kind) for own in kinds.values() for name, kind in own.items()},
        }

    one = schema({"type": "string", "contentEncoding": "base64"})
    content = {
        "application/json": {"schema": {"anyOf": [one, {"type": "array", "items": one, "maxItems": MOST_SAMPLES}]}},
        "multipart/form-data": {"schema": schema({"type": "string", "format": "binary"})},
    }
    return {"requestBody": {"required": True, "content": content}}
