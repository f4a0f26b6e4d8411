"""Usage errors for inputs that exceed the available memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedtemper.errors import UsageError

_REMEDY = "Use a smaller --image-size, or save the images as files, which are not held in memory."


def require_memory(byte_count: int, description: str) -> None:
    """Raise `UsageError` if `byte_count` exceeds physical memory, where an allocation may still succeed."""
    import psutil

    if byte_count > (total := psutil.virtual_memory().total):
        raise UsageError(
            f"{description} need {byte_count / 2**30:,.1f} GiB, and this machine has {total / 2**30:,.1f} "
            f"GiB. {_REMEDY}"
        )


@contextmanager
def convert_memory_errors() -> Iterator[None]:
    """Raise `UsageError` in place of a failed allocation."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Torch reports a failed CPU allocation as a plain RuntimeError.
        if not isinstance(error, MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UsageError(f"There is not enough memory ({str(error) or 'MemoryError'}). {_REMEDY}") from None
