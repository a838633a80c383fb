"""OpenAI's routes /v1/chat/completions and /v1/models, for any task that generates text."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.types import Receive, Scope, Send

from framework.contracts import Draft
from framework.errors import abridge
from framework.inference.model import TrainedModel
from framework.inference.server.batcher import Answer, Batcher, Sample
from framework.inference.server.bodies import parse_body, read_body
from framework.inference.server.chat_requests import BadParameter, ChatRequest, read_chat
from framework.inference.server.choices import Choice, Piece
from framework.inference.server.limits import Admission
from framework.inference.server.refusals import refusal_for, refusing_bad_input

# X-Accel-Buffering keeps nginx from collecting the events.
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}}


@dataclass
class _Order:
    chat: ChatRequest
    name: str
    model: TrainedModel  # With the request's settings for generation.
    sample: Sample


@dataclass
class Chats:
    models: Mapping[str, TrainedModel]  # Those that generate text, by the names that clients see.
    read: Callable[[Any, str | None], Sample]  # It checks a sample for a part of the model, as /predict does.
    batcher: Batcher
    admission: Admission

    def routes(self) -> APIRouter:
        router, created = APIRouter(prefix="/v1"), int(time.time())

        def described(name: str) -> dict[str, Any]:
            return {"id": name, "object": "model", "created": created, "owned_by": "lockstep"}

        @router.get("/models")
        async def models() -> dict[str, Any]:
            return {"object": "list", "data": list(map(described, self.models))}

        @router.get("/models/{name:path}")
        async def model(name: str) -> dict[str, Any]:
            return described(self._named(name))

        @router.post("/chat/completions", openapi_extra=_BODY)
        async def chat_completions(request: Request) -> Response:
            """A request of OpenAI's chat completions API."""
            return _Deferred(partial(self._answer, request))

        return router

    def _named(self, name: str | None) -> str:
        """A lone model answers to any name, since many clients send one of their own."""
        if not self.models:
            raise HTTPException(
                400, "This model generates no text from a prompt, so it cannot chat. Send its inputs to /predict."
            )
        if len(self.models) == 1:
            return next(iter(self.models))
        if name is None or name not in self.models:
            raise BadParameter("model", f"name one of the model's tasks: {abridge(self.models)}.", 404)
        return name

    def _order(self, request: Request, body: bytes) -> _Order:
        with refusing_bad_input():
            chat = read_chat(parse_body(request, body))
            model = self.models[name := self._named(chat.model)]
            inputs = chat.inputs({key: column.kind for key, column in model.task.inputs.items()})
            changes = chat.generation(model.generation)
            return _Order(chat, name, model.with_generation(changes), self.read(inputs, model.part))

    async def _answer(self, request: Request, send: Send) -> None:
        """The status is sent with the first piece, so that a prompt which the model refuses still gets its own."""
        stream = _EventStream(send)
        try:
            async with self.admission.place() as place:
                body = await read_body(request, self.admission, place)
                order = await asyncio.to_thread(self._order, request, body)
                head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": order.name}
                async with aclosing(self._pieces(request, order)) as pieces:
                    if order.chat.stream:
                        await _send_chunks(stream, head, pieces, bool(order.chat.stream_options.include_usage))
                    else:
                        wholes = {piece.number: piece.whole async for piece in pieces if piece.whole}
        except HTTPException as error:
            if not stream.has_begun:
                raise
            await stream.end(json.dumps(error_body(error)))
            return
        if order.chat.stream:
            await stream.end("[DONE]")
        else:
            text = json.dumps(head | _completion([wholes[number] for number in sorted(wholes)]))
            await Response(text, media_type="application/json")(request.scope, request.receive, send)

    async def _pieces(self, request: Request, order: _Order) -> AsyncGenerator[Piece, None]:
        """Yield the pieces of all choices as they come. The work ends when the client leaves, or its time is up."""
        chat, model, loop = order.chat, order.model, asyncio.get_running_loop()
        self.batcher.refuse_if_full(chat.n)
        queue: asyncio.Queue[Piece | HTTPException] = asyncio.Queue()
        # Without a seed, each request that samples is to get another text.
        first = secrets.randbits(62) if chat.samples and chat.seed is None else 0
        stops = list(filter(None, chat.stop))
        choices = [Choice(number, order.sample, first + number, stops, queue, loop) for number in range(chat.n)]
        kind = (model.part, frozenset(order.sample), repr(model.generation))
        answers = [self.batcher.submit(choice, partial(_write, model), kind) for choice in choices]

        def note_failure(answer: Answer) -> None:
            if not answer.cancelled() and isinstance(error := answer.result(), Exception):
                queue.put_nowait(refusal_for(error))

        def give_up(_: object = None) -> None:
            queue.put_nowait(HTTPException(400, "The client has left."))
            self.batcher.withdraw(answers)
            for choice in choices:
                choice.is_wanted = False

        for answer in answers:
            answer.add_done_callback(note_failure)
        # After the body, the only message is that the client has left.
        (leaving := asyncio.ensure_future(request.receive())).add_done_callback(give_up)
        try:
            unfinished = chat.n
            while unfinished:
                if isinstance(piece := await queue.get(), HTTPException):
                    raise piece
                unfinished -= piece.whole is not None
                yield piece
        finally:
            leaving.cancel()
            give_up()


def _write(model: TrainedModel, choices: Sequence[Choice]) -> list[None]:
    model.task.stream(model, [choice.sample for choice in choices], choices)
    if any(choice.is_wanted for choice in choices):
        raise model.task.error("stream", "ended before it gave each listener a draft with a finish_reason.")
    return [None] * len(choices)


class _Deferred(Response):
    """A response that is made while it is sent, so that one place and one deadline cover a whole stream."""

    def __init__(self, answer: Callable[[Send], Any]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(send)


class _EventStream:
    def __init__(self, send: Send) -> None:
        self._send, self.has_begun = send, False

    async def event(self, data: str, is_last: bool = False) -> None:
        if not self.has_begun:
            self.has_begun = True
            headers = [(name.encode(), value.encode()) for name, value in _STREAM_HEADERS.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not is_last})

    async def end(self, data: str) -> None:
        await self.event(data, is_last=True)


async def _send_chunks(
    stream: _EventStream, head: dict[str, Any], pieces: AsyncIterator[Piece], has_usage: bool
) -> None:
    head = head | {"object": "chat.completion.chunk"} | ({"usage": None} if has_usage else {})
    begun, wholes = set(), []

    async def send(number: int, delta: dict[str, str], finish_reason: str | None = None) -> None:
        choice = {"index": number, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        await stream.event(json.dumps(head | {"choices": [choice]}))

    async for piece in pieces:
        if piece.number not in begun:
            begun.add(piece.number)
            await send(piece.number, {"role": "assistant", "content": ""})
        if piece.reasoning:
            await send(piece.number, {"reasoning_content": piece.reasoning})
        if piece.text:
            await send(piece.number, {"content": piece.text})
        if piece.whole:
            wholes.append(piece.whole)
            await send(piece.number, {}, piece.whole.finish_reason)
    if has_usage:
        await stream.event(json.dumps(head | {"choices": [], "usage": _usage(wholes)}))


def _completion(wholes: Sequence[Draft]) -> dict[str, Any]:
    def choice(number: int, whole: Draft) -> dict[str, Any]:
        message = {"role": "assistant", "content": whole.text, "refusal": None}
        message |= {"reasoning_content": whole.reasoning} if whole.reasoning else {}
        return {"index": number, "message": message, "logprobs": None, "finish_reason": whole.finish_reason}

    choices = [choice(number, whole) for number, whole in enumerate(wholes)]
    return {"object": "chat.completion", "choices": choices, "usage": _usage(wholes)}


def _usage(wholes: Sequence[Draft]) -> dict[str, int] | None:
    if (prompt := wholes[0].prompt_tokens) is None:
        return None
    new = sum(whole.new_tokens or 0 for whole in wholes)
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def error_body(error: AnyHTTPException) -> dict[str, Any]:
    kinds = {429: "rate_limit_error", 503: "server_error"}
    kind = kinds.get(error.status_code, "invalid_request_error")
    name = error.name if isinstance(error, BadParameter) else None
    return {"error": {"message": error.detail, "type": kind, "param": name, "code": None}}
