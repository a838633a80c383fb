"""How much the server takes on: requests at once, their bytes, and their time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import HTTPException

MOST_SAMPLES = 1024  # In one request.
SILENT_SECONDS = 10.0  # For which a client may leave the server waiting.
STOP_SECONDS = 5.0  # That the requests in hand get after a signal.
_LARGEST_REQUESTS_AT_ONCE = 8


@dataclass(frozen=True)
class Limits:
    max_mb: int = 32
    max_tokens: int | None = None
    max_connections: int = 128
    timeout: float = 120


@dataclass(eq=False)
class Place:
    """The place that one request takes up while the server handles it."""

    deadline: asyncio.Timeout
    size: int = 0


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._places: set[Place] = set()
        self._is_stopping = False

    @asynccontextmanager
    async def place(self) -> AsyncIterator[Place]:
        if self._is_stopping:
            raise _unavailable("The server is stopping.")
        if len(self._places) >= self._limits.max_connections:
            raise _unavailable(f"{len(self._places):,} requests are in hand (--max-connections).")
        self._places.add(place := Place(asyncio.timeout(self._limits.timeout)))
        try:
            async with place.deadline:
                yield place
        except TimeoutError:
            late = f"The request took over {self._limits.timeout:g} s (--timeout)."
            raise _unavailable("The server is stopping." if self._is_stopping else late) from None
        finally:
            self._places.remove(place)

    def count_bytes(self, place: Place, size: int) -> None:
        """`size` is how much of its body a request has sent."""
        place.size, most = size, self._limits.max_mb * 2**20
        self.refuse_large(size)
        if sum(own.size for own in self._places) > _LARGEST_REQUESTS_AT_ONCE * most:
            raise _unavailable(f"The requests in hand hold over {_LARGEST_REQUESTS_AT_ONCE} times --max-mb.")

    def refuse_large(self, size: int) -> None:
        if size > self._limits.max_mb * 2**20:
            raise HTTPException(413, f"The request is larger than {self._limits.max_mb} MB (--max-mb).")

    def stop(self) -> None:
        self._is_stopping, end = True, asyncio.get_running_loop().time() + STOP_SECONDS
        for place in self._places:
            if not place.deadline.expired():
                place.deadline.reschedule(min(place.deadline.when() or end, end))


def _unavailable(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause} Try again later.", {"Retry-After": "1"})
