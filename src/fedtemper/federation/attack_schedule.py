"""Detects catastrophic overfitting to the training attack, and then adds attack steps.

In a probe, one client attacks a few training images twice. While the training attack is sound, it finds
most of the errors that the strong one finds.
"""

from dataclasses import dataclass, replace

from fedtemper.federation.messages import TrainMetrics

STEP_COUNTS = (1, 3, 5, 10)
_EMA_DECAY = 0.8
_MAX_MISSED_FRACTION = 0.2  # of the errors found
_MIN_EXCESS_MISSES = 3  # missed errors beyond that, so that chance does not trigger it


@dataclass(frozen=True)
class AttackStepScheduler:
    """Moving averages of the errors that a stronger attack finds, and that the training attack misses."""

    steps: int
    errors: float = 0
    missed: float = 0

    def update(self, metrics: TrainMetrics) -> "AttackStepScheduler":
        """Return the scheduler after a round with these `metrics`, with more `steps` if too many errors were
        missed.
        """
        if not metrics.probed:
            return self
        errors = _EMA_DECAY * self.errors + metrics.broken_by_any_attack
        missed = _EMA_DECAY * self.missed + metrics.broken_by_any_attack - metrics.broken_by_training_attack
        if missed > _MAX_MISSED_FRACTION * errors + _MIN_EXCESS_MISSES and self.steps < STEP_COUNTS[-1]:
            return AttackStepScheduler(next(steps for steps in STEP_COUNTS if steps > self.steps))
        return replace(self, errors=errors, missed=missed)
