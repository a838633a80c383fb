"""Each end of a new connection proves that it has the job's token, which itself is never sent.

Until then only a fixed number of bytes is read, and nothing is parsed.
"""

import hmac
import secrets
from asyncio import StreamReader, StreamWriter

GREETING = b"lockstep-3\n"
_SIZE = 32  # A challenge and a proof each have this many bytes.


async def is_from_this_job(reader: StreamReader, writer: StreamWriter, token: str) -> bool:
    """On rank 0."""
    ours = secrets.token_bytes(_SIZE)
    writer.write(GREETING + ours)
    challenges = ours + await reader.readexactly(_SIZE)
    if not hmac.compare_digest(await reader.readexactly(_SIZE), _proof(token, b"rank", challenges)):
        return False
    writer.write(_proof(token, b"server", challenges))
    return True


async def is_greeted(reader: StreamReader) -> bool:
    """On a rank: whether the other end is some job's rank 0."""
    return await reader.readexactly(len(GREETING)) == GREETING


async def leads_this_job(reader: StreamReader, writer: StreamWriter, token: str) -> bool:
    """On a rank that has been greeted."""
    ours = secrets.token_bytes(_SIZE)
    challenges = await reader.readexactly(_SIZE) + ours
    writer.write(ours + _proof(token, b"rank", challenges))
    return hmac.compare_digest(await reader.readexactly(_SIZE), _proof(token, b"server", challenges))


def _proof(token: str, role: bytes, challenges: bytes) -> bytes:
    return hmac.digest(token.encode(errors="replace"), role + challenges, "sha256")
