"""Fetching from the Hugging Face hub or a folder, with one message for all that can go wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from framework.errors import ConfigError
from framework.utils.activity import doing
from framework.utils.imports import optional


@contextmanager
def fetching(name: str) -> Iterator[Any]:
    with quiet_transformers() as transformers, explaining_downloads(name):
        yield transformers


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Every rank would draw its progress bars and tables."""
    transformers = optional("transformers")
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def explaining_downloads(name: str) -> Iterator[None]:
    try:
        with doing(f"downloading or loading {name}"):
            yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise ConfigError(
            f"'{name}' cannot be loaded: {reason:.300}.\n"
            "Check the name. Without a network, fill the library's cache on another machine, or name a folder."
        ) from None
