"""uvicorn's server, with the limits that it lacks: it would keep a silent connection for good."""

import asyncio
import json
import socket
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from framework.inference.server import limits
from framework.inference.server.limits import Admission, Limits

_SPARE_CONNECTIONS = 64  # Beyond --max-connections, for /health and for refusals.
_LINGER_SECONDS = 0.5


def server_for(app: FastAPI, own_limits: Limits) -> uvicorn.Server:
    admission: Admission = app.state.admission
    kept: dict[Any, None] = {}  # Connections, in the order of their last answers.
    refused: set[Any] = set()

    class Connection(H11Protocol):
        _timer: asyncio.TimerHandle | None = None
        _stall: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._await_request(limits.SILENT_SECONDS)
            if len(self.connections) - len(refused) > own_limits.max_connections + _SPARE_CONNECTIONS:
                oldest = next(own for own in kept if own.is_idle())
                oldest.refuse_if_idle(HTTPStatus.SERVICE_UNAVAILABLE, "Too many connections are open.")

        def data_received(self, data: bytes) -> None:
            if self not in refused:
                super().data_received(data)

        def on_response_complete(self) -> None:
            super().on_response_complete()
            is_sent = not self.transport.get_write_buffer_size()
            self._await_request(limits.SILENT_SECONDS if is_sent else own_limits.timeout)

        def pause_writing(self) -> None:
            """A stream to a client that reads nothing would never be complete."""
            super().pause_writing()
            self._stall = self.loop.call_later(own_limits.timeout, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._stall:
                self._stall.cancel()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            if self._stall:
                self._stall.cancel()
            self._forget()
            refused.discard(self)

        def is_idle(self) -> bool:
            return self.cycle is None or self.cycle.response_complete

        def refuse_if_idle(self, status: HTTPStatus, detail: str) -> None:
            if not self.is_idle():
                return
            self._forget()
            refused.add(self)
            if not self.transport.is_closing():
                with suppress(OSError):
                    self.transport.write(_last_answer(status, detail))
                    self.transport.write_eof()
            # Closed at once, a connection with unread bytes is reset, and the client loses the answer.
            self._timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)

        def _await_request(self, seconds: float) -> None:
            self._forget()
            if self in self.connections:
                kept[self] = None
                late = f"No request came in {seconds:g} s."
                self._timer = self.loop.call_later(seconds, self.refuse_if_idle, HTTPStatus.REQUEST_TIMEOUT, late)

        def _forget(self) -> None:
            kept.pop(self, None)
            if self._timer:
                self._timer.cancel()

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            admission.stop()  # Or uvicorn would cancel the requests in hand, and answer them with 500.
            await super().shutdown(sockets)

    patience = int(limits.STOP_SECONDS) + 3
    return Server(
        uvicorn.Config(app, http=Connection, ws="none", log_level="warning", timeout_graceful_shutdown=patience)
    )


def _last_answer(status: HTTPStatus, detail: str) -> bytes:
    body = json.dumps({"detail": detail})
    headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
    return f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n\r\n{body}".encode()
