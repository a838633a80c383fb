"""The routes: /predict, /health, OpenAI's under /v1, and FastAPI's /docs and /openapi.json."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException as AnyHTTPException
from torch import nn

from framework.contracts import ColumnKind
from framework.data.column_values import FILE_KINDS
from framework.errors import ConfigError
from framework.inference.model import TrainedModel
from framework.inference.server.batcher import Batcher, Run, Sample
from framework.inference.server.bodies import parse_body, read_body
from framework.inference.server.chat import Chats, error_body
from framework.inference.server.inputs import read_sample
from framework.inference.server.limits import MOST_SAMPLES, Admission, Limits
from framework.inference.server.refusals import encodable, refusal_for, refusing_bad_input
from framework.targets.outputs import with_inline_pictures
from framework.utils.files import to_json


def create_app(
    model: TrainedModel, batch_size: int, limits: Limits, generation: Mapping[str, Any], model_name: str = "model"
) -> FastAPI:
    # A wrong setting for generation is refused now, and not at the first request.
    parts = {name: model.for_task(name).with_generation(generation) for name in model.tasks}
    kinds = {name: {key: own.kind for key, own in part.task.inputs.items()} for name, part in parts.items()}
    if not any(kinds.values()):
        raise ConfigError("The model's dataset saved no processors(), so nothing says what a request must hold.")
    checks = {
        name: part.task.own.limit_requests(part, limits.max_tokens)
        for name, part in parts.items()
        if part.task.has("limit_requests")
    }
    if limits.max_tokens and not checks:
        raise ConfigError("--max-tokens is for a model that generates text. This one cuts a text as in training.")
    batcher, admission = Batcher(batch_size), Admission(limits)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with ExitStack() as hooks:
            # A GPU replays graphs, which call no hook, and whose recording an exception would spoil.
            for layer in _run_at_each_token(model.module) if model.generation and model.device.type == "cpu" else ():
                hooks.enter_context(layer.register_forward_pre_hook(batcher.stop_if_abandoned))
            yield
        batcher.close()

    app = FastAPI(title=f"{type(model.module).__name__}, trained with Lockstep", lifespan=lifespan, redoc_url=None)
    app.state.admission = admission
    app.exception_handler(AnyHTTPException)(_error_response)

    def checked(given: Any, task: str | None) -> Sample:
        sample = read_sample(given, kinds[task])
        if task in checks:
            checks[task](sample)
        return sample

    def samples_in(request: Request, body: bytes, task: str | None) -> tuple[list[Sample], bool]:
        """Return a request's samples, and whether they came as a list."""
        with refusing_bad_input():
            model.for_task(task)
            given = parse_body(request, body)
            samples = [checked(one, task) for one in _listed(given)]
        return samples, isinstance(given, list)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "waiting": len(batcher)}

    @app.post("/predict", openapi_extra=_request_schema(kinds))
    async def predict(request: Request, task: str | None = None) -> Response:
        """One sample, or a JSON list of them. In JSON, a file is its content in base64."""
        async with admission.place() as place:
            body = await read_body(request, admission, place)
            samples, is_list = await asyncio.to_thread(samples_in, request, body, task)
            run = partial(model.predict_batch, task=task, generation=generation)
            rows = await _rows_for(request, batcher, samples, run, task)
        for number, row in enumerate(rows):
            if isinstance(row, Exception):
                raise refusal_for(row, f"Sample {number}: " if is_list else "")
        text = await asyncio.to_thread(_as_json, rows, is_list)
        return Response(encodable(text), media_type="application/json")

    readers = {name: part for name, part in parts.items() if kinds[name].keys() & {"text", "messages"}}
    writers = {name or model_name: part for name, part in readers.items() if part.task.generates}
    app.include_router(Chats(writers, checked, batcher, admission).routes())
    return app


async def _error_response(request: Request, error: AnyHTTPException) -> Response:
    if request.url.path.startswith("/v1/"):
        return JSONResponse(error_body(error), error.status_code, error.headers)
    return await http_exception_handler(request, error)


def _run_at_each_token(module: nn.Module) -> set[nn.Module]:
    holders = [module, *(part for part in module.modules() if getattr(part, "generates", False))]
    return {child for holder in holders for child in holder.children()}


async def _rows_for(request: Request, batcher: Batcher, samples: list[Sample], run: Run, task: str | None) -> list[Any]:
    """A row or an exception for each sample. The work ends when the client leaves, or when its time is up."""
    batcher.refuse_if_full(len(samples))
    answers = [batcher.submit(sample, run, (task, frozenset(sample))) for sample in samples]
    rows: asyncio.Future[Any] = asyncio.gather(*answers, return_exceptions=True)
    # After the body, the only message is that the client has left.
    leaving: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([rows, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not rows.done():
            raise HTTPException(400, "The client has left.")
        return list(rows.result())
    finally:
        leaving.cancel()
        batcher.withdraw(answers)


def _as_json(rows: list[Any], is_list: bool) -> str:
    """A row at a time, since Python's encoder lets no other thread run."""
    texts = [to_json(with_inline_pictures(row)) for row in rows]
    return f"[{', '.join(texts)}]" if is_list else texts[0]


def _listed(given: Any) -> list[Any]:
    if isinstance(given, list) and len(given) > MOST_SAMPLES:
        raise HTTPException(413, f"The request has {len(given):,} samples, and may have {MOST_SAMPLES:,}.")
    return given if isinstance(given, list) else [given]


def _request_schema(kinds: Mapping[str | None, Mapping[str, ColumnKind]]) -> dict[str, Any]:
    def schema(file: dict[str, str]) -> dict[str, Any]:
        def of(kind: ColumnKind) -> dict[str, Any]:
            if kind in FILE_KINDS:
                return {"type": "array", "items": file} if kind == "images" else file
            types = {"text": "string", "value": ["string", "number", "null"]}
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
