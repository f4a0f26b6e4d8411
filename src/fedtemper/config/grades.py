"""The order of the classes in an ordinal task."""

import re
from collections.abc import Sequence

from fedtemper.config.settings import Settings
from fedtemper.errors import UsageError, format_list


def resolve_grades(settings: Settings, classes: Sequence[str]) -> tuple[int, ...] | None:
    """Return the grade of each of `classes`, from 0 for the lowest, or None unless the task is ordinal."""
    if settings.task != "ordinal":
        return None
    if settings.class_order:
        order = list(settings.class_order)
        if sorted(order) != sorted(classes):
            raise UsageError(
                f"--class-order should name each class once, from lowest to highest. It has "
                f"{format_list(order)}, and the classes are {format_list(classes)}."
            )
    elif all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in classes):
        order = sorted(classes, key=float)
    else:
        raise UsageError(
            f"--task ordinal needs the order of the classes {format_list(classes)}. Give them from lowest to "
            "highest as --class-order A,B,C."
        )
    return tuple(map(order.index, classes))
