"""Exceptions, each with its exit code, and the record of a failure that travels between processes."""

import difflib
import errno
import heapq
import os
import signal
import socket
import traceback
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

OTHER_OBJECTIVE = "A model that gives embeddings needs objective=contrastive."
_MOST_COMPARED = 500
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SHORT_WRITES = ("unexpected pos", "PytorchStreamWriter failed writing")  # All that torch says of a full disk.


class LockstepError(Exception):
    """An error whose message is enough: it is shown without a traceback."""

    exit_code = 1
    failure: "Failure | None" = None  # Set once a rank has reported it.


class ConfigError(LockstepError):
    """A mistake in the config or on the command line.

    `problem` is the message without its key and remedy, for a caller that has others to name.
    """

    exit_code = 2

    def __init__(self, *message: object, problem: str | None = None) -> None:
        super().__init__(*message)
        self.problem = problem


class NeedsTrust(ConfigError):
    """A saved model that could run other people's code, from a folder that was not said to be trusted."""


class SettingError(ConfigError):
    """A mistake in one key. `locating_settings` adds the file and line that set it."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(key, message)
        self.key, self.message = key, message

    def __str__(self) -> str:
        return f"{self.key}: {self.message}"


class DataError(LockstepError):
    """An input file that is missing or cannot be used."""

    exit_code = 2


class NewerFormat(DataError):
    """A file that a later release of Lockstep wrote."""


class InputTooLarge(DataError):
    """An input past a limit of the server, which answers it with the status 413."""


class WriteError(DataError, OSError):
    """A file that the disk does not take. Like any OSError, it is made from a number, a cause and a path."""

    def __str__(self) -> str:
        remedy = "Make room on its disk" if self.errno in _NO_ROOM else "Correct that, or name another place"
        return f"{self.filename or 'A file'} cannot be written: {self.strerror}. {remedy}, and try again."


def full_disk(error: BaseException) -> WriteError | None:
    """The lack of room that led to `error`, if one did. Libraries wrap it, or keep only its words."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while isinstance(cause, Exception) and cause not in seen:
        if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
            return WriteError(cause.errno, cause.strerror, cause.filename)
        if not isinstance(cause, LockstepError):  # Ours may quote a user's text.
            for number in _NO_ROOM:
                if os.strerror(number) in str(cause):
                    return WriteError(number, str(cause).strip().splitlines()[0].rstrip("."))
            if any(words in str(cause) for words in _SHORT_WRITES):
                return WriteError(errno.ENOSPC, "No space left on device, or in the quota")
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return None


class RunFailed(LockstepError):
    """A rank failed, and the run stopped."""

    failure: "Failure"

    def __init__(self, failure: "Failure") -> None:
        super().__init__(failure)
        self.failure = failure
        self.exit_code = failure.exit_code


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. Like Ctrl-C, it passes through `except Exception`."""

    failure: "Failure | None" = None

    def __init__(self, signal_number: int, message: str = "") -> None:
        super().__init__(message or f"Interrupted by {signal.Signals(signal_number).name}.")
        self.exit_code = 128 + signal_number


FailureKind = Literal["config", "data", "interrupted", "error", "lost", "stuck"]


@dataclass(frozen=True)
class Failure:
    """The first cause of a run's end. `lost` is a rank that died, froze, was cut off or never came."""

    kind: FailureKind
    rank: int
    host: str
    update: int | None
    message: str
    traceback: str = ""
    exit_code: int = 1

    @classmethod
    def of(cls, error: BaseException, rank: int, update: int | None) -> "Failure":
        """The record of an exception that was raised in this process."""
        host = socket.gethostname()
        if isinstance(known := getattr(error, "failure", None), Failure):
            return known
        if isinstance(error, KeyboardInterrupt):
            stop = error if isinstance(error, Interrupted) else Interrupted(signal.SIGINT)
            return cls("interrupted", rank, host, update, str(stop), exit_code=stop.exit_code)
        if isinstance(error, ConfigError):
            return cls("config", rank, host, update, str(error), exit_code=error.exit_code)
        if isinstance(error, DataError):
            return cls("data", rank, host, update, str(error), exit_code=error.exit_code)
        if isinstance(error, LockstepError):
            return cls("error", rank, host, update, str(error))
        if no_room := full_disk(error):
            return cls("data", rank, host, update, str(no_room), exit_code=no_room.exit_code)
        message = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
        return cls("error", rank, host, update, message, "".join(traceback.format_exception(error)))

    def __str__(self) -> str:
        if self.kind in ("config", "interrupted"):
            return self.message
        when = "before the first update" if self.update is None else f"at update {self.update}"
        return f"rank {self.rank} on {self.host} failed {when}: {self.message}"

    def as_error(self) -> BaseException:
        """What to raise for this failure, on any rank."""
        if self.kind not in ("interrupted", "config", "data"):
            return RunFailed(self)
        if self.kind == "interrupted":
            error: Interrupted | LockstepError = Interrupted(self.exit_code - 128, self.message)
        else:
            error = (ConfigError if self.kind == "config" else DataError)(str(self))
        error.failure = self
        return error


def suggest(name: str, valid: Iterable[object], shown: int = 12) -> str:
    """A sentence with the valid name nearest to `name` or, if none is near, a list of them."""
    by_lower_case = {choice.lower(): choice for choice in sorted(map(str, valid))}
    if near := difflib.get_close_matches(name.lower(), _likeliest(name.lower(), by_lower_case), n=1):
        return f"Did you mean '{by_lower_case[near[0]]}'?"
    if not by_lower_case:
        return "There are none to choose from."
    return f"Valid names: {abridge(by_lower_case.values(), shown)}."


def _likeliest(name: str, choices: Collection[str]) -> Collection[str]:
    """difflib takes a second for 50,000 names, so it gets those that share the most triples of letters."""
    if len(choices) <= _MOST_COMPARED:
        return choices
    triples = [name[start : start + 3] for start in range(min(max(1, len(name) - 2), 24))]
    return heapq.nlargest(_MOST_COMPARED, choices, key=lambda choice: sum(map(choice.__contains__, triples)))


def abridge(items: Iterable[object], shown: int = 12) -> str:
    """A comma-separated list that stays short enough for a message."""
    words = [str(item) for item in items]
    return ", ".join(words[:shown]) + (f" and {len(words) - shown} more" if len(words) > shown else "")


def entry(values: Mapping[str, Any], key: str, holder: Literal["batch", "output"]) -> Any:
    """`values[key]`, or an error that names the keys that a batch or a model's output does have."""
    if key in values:
        return values[key]
    setting = "target_key" if holder == "batch" else "output_key"
    hint = f" {OTHER_OBJECTIVE}" if any("embed" in str(name) for name in values) else ""
    raise ConfigError(
        f"The {'batch' if holder == 'batch' else 'output of the model'} has no '{key}'. {suggest(key, values)}\n"
        f"Rename the entry, or set {setting} on the loss or metric that reads it.{hint}"
    )
