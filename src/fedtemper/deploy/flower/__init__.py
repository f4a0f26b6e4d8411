"""Everything that touches Flower. It uses private calls, which is why the version is pinned."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from fedtemper.errors import UsageError
from fedtemper.host import set_environment, silence_logger

PARENT_HEADER = "fedtemper-parent"  # carries the password of the coordinator's own SuperLink
_OFFLINE_VARIABLES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TRACING_ENABLED": "0",
}

if find_spec("flwr") is None:
    raise UsageError('Deployment needs an extra: pip install ".[flower]" in the fedtemper directory.')


@contextmanager
def configure_flower() -> Iterator[None]:
    """Disable Flower's telemetry, update check and logging within the block."""
    with set_environment(**_OFFLINE_VARIABLES), silence_logger("flwr", logging.CRITICAL):
        yield


with configure_flower():  # it reads its telemetry switch when it is imported
    import flwr.supercore.telemetry  # noqa: F401
