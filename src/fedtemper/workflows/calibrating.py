"""Model selection and calibration, from validation counts."""

import math
from collections.abc import Callable

from torch import Tensor

from fedtemper.federation.trainer import Trainer
from fedtemper.metrics.calibration import fit_calibration, fit_operating_point
from fedtemper.metrics.counts import EvalCounts
from fedtemper.metrics.ood import OodDetector
from fedtemper.metrics.state import MetricState
from fedtemper.progress import SILENT, Progress
from fedtemper.runs.calibration import Calibration
from fedtemper.runs.directory import Run
from fedtemper.storage import exists
from fedtemper.tensors import add_key_prefix, read_tensors, select_by_prefix, write_tensors
from fedtemper.workflows.spec import RunSpec

ComputeStatistics = Callable[
    [OodDetector | None], Tensor | None
]  # the training images, if any client responds
_EARLIEST_FRACTION = 0.3  # of the rounds: before, a model is accurate and not yet robust
_SMALL_LOSS = 0.2  # a rise that the attack's warm-up may cause by itself


def keep_if_best(
    run: Run,
    spec: RunSpec,
    model: Trainer,
    counts: EvalCounts,
    round_number: int,
    progress: Progress = SILENT,
) -> None:
    """Save the weights if their calibrated validation loss is not clearly above the lowest so far.

    An early round is kept only if the loss is then driven far up, as poisoning does.
    """
    schedule, images = spec.schedule, counts.natural.images
    # Clean images say little of a vote under noise.
    is_passed_over = spec.method.method == "smoothing" and round_number < schedule.rounds
    if is_passed_over or not counts.tables or (fitted := fit_calibration(counts.tables, images)) is None:
        return
    is_early = round_number < max(_EARLIEST_FRACTION, schedule.epsilon_warmup) * schedule.rounds
    retained, metadata = read_tensors(run.best_file) if exists(run.best_file) else ({}, {})
    lowest = metadata.get("lowest_loss", fitted.loss)
    error = math.sqrt((lowest + 1 / images) / images)  # about one standard error
    if fitted.loss > 2 * lowest + 4 * error + _SMALL_LOSS:
        if not metadata["is_driven_up"]:
            progress.print_note(
                f"Round {round_number}: the validation loss has risen from {lowest:.2f} to {fitted.loss:.2f}."
            )
            write_tensors(run.best_file, retained, metadata | {"is_driven_up": True})
    elif metadata.get("is_early", True) or fitted.loss <= lowest + error:
        lowest = fitted.loss if metadata.get("is_early") and not is_early else min(lowest, fitted.loss)
        metadata = {"round": round_number, "images": images, "lowest_loss": lowest}
        tensors = add_key_prefix("weights", model.flat.copy_weights()) | add_key_prefix(
            "scores", counts.tables
        )
        write_tensors(run.best_file, tensors, metadata | {"is_early": is_early, "is_driven_up": False})


def calibrate(
    run: Run, spec: RunSpec, model: Trainer, compute_statistics: ComputeStatistics, progress: Progress
) -> None:
    """Load the best round's weights into `model`, and write calibration.json."""
    calibration = Calibration.load(run) if exists(run.calibration_file) else Calibration()
    if calibration.familiarity is None:
        calibration = calibration.model_copy(update={"familiarity": _fit_ood_detector(compute_statistics)})
    if exists(run.best_file):
        best, metadata = read_tensors(run.best_file)
        model.flat.load(select_by_prefix("weights", best))
        scores, config = MetricState(select_by_prefix("scores", best)), spec.decision
        positive = spec.classes.index(config.positive_class) if config.positive_class else None
        calibration = Calibration(
            round=metadata["round"],
            is_driven_up=metadata["is_driven_up"],
            decision=fit_operating_point(scores, metadata["images"], config.operating_point, positive),
            scores=scores.to_lists(),
            familiarity=calibration.familiarity,
        )
        if metadata["round"] < spec.schedule.rounds:
            progress.print_note(
                f"Keeping the model of round {metadata['round']}, the best on the validation images."
            )
    calibration.save(run)


def _fit_ood_detector(compute_statistics: ComputeStatistics) -> OodDetector | None:
    if (moments := compute_statistics(None)) is None:
        return None
    fitted = OodDetector.from_moments(moments)
    return None if (distances := compute_statistics(fitted)) is None else fitted.with_threshold(distances)
