"""Training objectives. Subclass `Method` to add one."""

from fedtemper.methods.base import Batch, Method, PredictionAttackMethod

__all__ = ["Batch", "Method", "PredictionAttackMethod"]
