"""Everything that depends on the kind of label."""

from fedtemper.tasks.base import Task
from fedtemper.tasks.multiclass import MULTICLASS

__all__ = ["MULTICLASS", "Task"]
