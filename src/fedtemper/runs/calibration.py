"""calibration.json: the selected round, the calibration parameters and the out-of-distribution detector."""

from typing import Self

from pydantic import NonNegativeInt, ValidationError

from fedtemper.config.types import Schema
from fedtemper.errors import UsageError
from fedtemper.evaluation.positive_class import resolve_positive_class
from fedtemper.metrics.calibration import fit_operating_point
from fedtemper.metrics.calibration_parameters import CalibrationParameters
from fedtemper.metrics.ood import OodDetector
from fedtemper.metrics.scores import get_table_shapes
from fedtemper.metrics.state import MetricState
from fedtemper.runs.directory import Run
from fedtemper.storage import create_corruption_error, write_text


class Calibration(Schema):
    round: NonNegativeInt = 0  # whose weights were kept, if validation images chose it
    is_driven_up: bool = False  # the last validation loss was far above that round's
    decision: CalibrationParameters | None = None
    scores: dict[str, list[float]] = {}  # noqa: RUF012 (the validation tables, for another operating point)
    familiarity: OodDetector | None = None

    @classmethod
    def load(cls, run: Run) -> Self:
        """Return the calibration of `run`, which is empty if the run does not calibrate."""
        if not run.settings.calibrate:
            return cls()
        try:
            return cls.model_validate_json(run.calibration_file.read_bytes())
        except ValidationError as error:
            raise create_corruption_error(run.calibration_file, error.errors()[0]["msg"]) from None

    def save(self, run: Run) -> None:
        write_text(run.calibration_file, self.model_dump_json() + "\n")


def load_decision(
    run: Run, operating_point: str | None = None, positive_name: str | None = None
) -> CalibrationParameters | None:
    """Return the calibration parameters of `run`, refitted if another `operating_point` is given."""
    calibration, classes = Calibration.load(run), run.info["classes"]
    if operating_point is None:
        return calibration.decision
    if calibration.decision is None:
        raise UsageError(
            f"{run.path} was not calibrated on validation images, so it has no other operating point. "
            f"Train again, or on from it with --init, and give --operating-point {operating_point}."
        )
    positive = resolve_positive_class(classes, positive_name or run.settings.positive_class, operating_point)
    tables = MetricState.from_lists(calibration.scores, get_table_shapes(len(classes), is_final=False))
    label = classes.index(positive) if positive else None
    return fit_operating_point(tables, calibration.decision.validation_images, operating_point, label)
