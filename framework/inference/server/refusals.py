"""The statuses with which the server answers errors."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import HTTPException

from framework.errors import InputTooLarge, LockstepError
from framework.utils.console import log
from framework.utils.devices import is_out_of_memory


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except LockstepError as error:
        raise HTTPException(413 if isinstance(error, InputTooLarge) else 400, encodable(str(error))) from None


def refusal_for(error: BaseException, prefix: str = "") -> HTTPException:
    """A model of the user's may refuse an input with any exception."""
    if isinstance(error, LockstepError):
        return HTTPException(400, encodable(f"{prefix}{error}"))
    log.warning(f"The model failed on a request.\n{''.join(traceback.format_exception(error))}")
    cause = encodable(f"{prefix}The model failed on this input: {type(error).__name__}: {error!s:.200}")
    return HTTPException(503 if isinstance(error, MemoryError) or is_out_of_memory(error) else 422, cause)


def encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
