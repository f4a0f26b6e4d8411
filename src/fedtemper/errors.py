"""The errors that reach a user as one message, without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class FedtemperError(Exception):
    """The base class of errors that stop a command."""

    exit_code = 1


class UsageError(FedtemperError, ValueError):
    """Invalid settings, data or model. The message names the cause and the fix."""

    exit_code = 2


class DivergedError(FedtemperError):
    """The loss or the weights became non-finite. The last good checkpoint is kept."""

    @classmethod
    def from_round(cls, round_number: int, rate_flag: str) -> "DivergedError":
        retained = f"The checkpoint of round {round_number - 1} is kept. " if round_number > 1 else ""
        return cls(
            f"Training diverged in round {round_number}. {retained}Start a new run with a lower {rate_flag}."
        )


def suggest_closest_name(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid` to `name`, or lists them."""
    names = list(valid)
    close = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    if close:
        return f"Did you mean {close[0]}?"
    return f"Choose from {format_list(names, max_count=16)}."


def format_list(items: Sequence[object], max_count: int = 10, separator: str = ", ") -> str:
    """Join the first `max_count` of `items`, and say how many more there are."""
    shown = separator.join(str(item) for item in items[:max_count])
    return shown if len(items) <= max_count else f"{shown}{separator}and {len(items) - max_count:,} more"


def to_cli_flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")
