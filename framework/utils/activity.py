"""What a command is busy with, which a thread tells whenever the screen has been silent for long."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from framework.utils import console

SILENCE_SECONDS = 10.0
_LONGEST_SILENCE = 60.0  # The pauses grow up to this, so that hours of work fill no log.


@dataclass(eq=False)
class Activity:
    name: str  # It continues the word "Still", as "saving a checkpoint" does.
    detail: Callable[[], str] | None = None  # It says how far the step has got.
    on_screen: bool = False  # Whether a progress bar shows it, and all that happens within it.
    began: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        return f"{self.name}: {self.detail()}" if self.detail else self.name


_activities: list[Activity] = []  # The innermost is the last.


@contextmanager
def doing(name: str) -> Iterator[Activity]:
    """Name a step that may take long. It serves as a decorator too."""
    activity, ended = Activity(name), threading.Event()
    watcher = None if _activities else threading.Thread(target=_watch, args=[ended], name="lockstep-word", daemon=True)
    _activities.append(activity)
    try:
        if watcher:
            watcher.start()
        yield activity
    finally:
        _activities.remove(activity)
        ended.set()
        if watcher and watcher.is_alive():
            watcher.join()


def current_activity() -> Activity | None:
    """The innermost that has lasted long enough to be worth naming."""
    lasting = [own for own in list(_activities) if time.monotonic() - own.began > SILENCE_SECONDS / 10]
    return lasting[-1] if lasting else None


def _watch(ended: threading.Event) -> None:
    began = time.monotonic()
    while not ended.wait(SILENCE_SECONDS / 10):
        now, activity = time.monotonic(), current_activity()
        if activity is None or any(own.on_screen for own in _activities):
            continue
        pause = min(max(SILENCE_SECONDS, (now - activity.began) / 2), _LONGEST_SILENCE)
        if now - max(began, console.last_line_time()) >= pause:
            began = now
            console.log.info(f"Still {activity} ({console.duration(now - activity.began)}).")
