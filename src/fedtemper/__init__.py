"""Train one accurate, adversarially robust image classifier across sites that cannot pool their data."""

from typing import TYPE_CHECKING, Any

from fedtemper.errors import DivergedError, FedtemperError, UsageError

if TYPE_CHECKING:
    from fedtemper.api import (
        Run,
        certify,
        compare,
        evaluate,
        export,
        forecast_privacy,
        inspect,
        load_model,
        local_ensemble,
        predict,
        resume,
        train,
        write_report,
    )

__all__ = [
    "DivergedError",
    "FedtemperError",
    "Run",
    "UsageError",
    "certify",
    "compare",
    "evaluate",
    "export",
    "forecast_privacy",
    "inspect",
    "load_model",
    "local_ensemble",
    "predict",
    "resume",
    "train",
    "write_report",
]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that `--help` starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'fedtemper' has no attribute {name!r}")
    from fedtemper import api

    return getattr(api, name)
