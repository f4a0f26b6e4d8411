"""Changes to the host program's state, which last only as long as they are needed."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def silence_logger(logger: str | logging.Logger, level: int = logging.ERROR) -> Iterator[None]:
    """Temporarily raise the level of `logger` to `level`."""
    target_logger = logging.getLogger(logger) if isinstance(logger, str) else logger
    before = target_logger.level
    target_logger.setLevel(level)
    try:
        yield
    finally:
        target_logger.setLevel(before)


@contextmanager
def set_environment(**variables: str) -> Iterator[None]:
    """Temporarily set the environment `variables`."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
