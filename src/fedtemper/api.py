"""The Python interface. Torch is imported only after the settings have passed their checks."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from fedtemper.config.arguments import UserCode, find_custom_functions, separate_objects
from fedtemper.config.keywords import EvaluateKeywords, InspectKeywords, TrainKeywords
from fedtemper.config.resolve import merge_settings, validate_settings
from fedtemper.config.settings import CertifySettings, DataSettings, EvaluationSettings, ForecastSettings
from fedtemper.config.study import plan_study
from fedtemper.config.types import SITES
from fedtemper.errors import UsageError, format_list
from fedtemper.progress import SILENT, Progress
from fedtemper.runs.directory import Run, open_output_directory, resolve_with_init
from fedtemper.runs.tracking import OnRound, observe_rounds, require_tracker
from fedtemper.storage import CorruptFileError, exists, write_text

if TYPE_CHECKING:
    from torch import nn

    from fedtemper.evaluation.certification import CertificationResult
    from fedtemper.evaluation.result import EvaluationResult
    from fedtemper.methods import Method
    from fedtemper.models.build import ModelObject
    from fedtemper.models.classifier import Classifier

PathLike = str | os.PathLike[str]


def train(
    *,
    config: PathLike | None = None,
    on_round: OnRound | None = None,
    progress: bool = True,
    **settings: Unpack[TrainKeywords],
) -> Run:
    """Train and evaluate a model over simulated clients, and return its run directory.

    Args:
        config: A TOML file of settings.
        on_round: Gets each round's metrics once it is saved. If it returns True, the run stops, unfinished.
        progress: Whether to report on stderr.
        **settings: Those of `fedtemper train`, which win over the file. `data` may also be arrays or a
            Dataset, `model` a module or a factory, `method` a subclass of `Method`, and `combine`, `poison`
            and any of `attacks` a function.
    """
    overrides, data, code = separate_objects(settings, config)
    requested_settings = resolve_with_init(overrides)
    if requested_settings.out:
        Run(requested_settings.out).validate_unused()
    require_tracker(requested_settings.tracker)

    from fedtemper.workflows.cross_validation import check_folds, finish_simulation
    from fedtemper.workflows.setup import create_simulation
    from fedtemper.workflows.simulation import begin_simulation

    display = create_progress(progress)
    simulation = create_simulation(requested_settings, data, code, display)
    check_folds(simulation, data, code.with_named_code(overrides))
    name = f"{requested_settings.recipe}-{Path(requested_settings.data).stem.strip('<>')}"
    with open_output_directory(requested_settings.out, name) as path, (run := Run(path)).lock():
        run.validate_unused()
        begin_simulation(run, simulation, display)
        with _add_resume_hint(run), observe_rounds(display, run, on_round) as observer:
            finish_simulation(run, simulation, data, code.with_named_code(overrides), observer)
            if requested_settings.report is not False:
                write_report(run)
    return run


def resume(
    run: PathLike,
    *,
    model: ModelObject | None = None,
    method: str | type[Method] | None = None,
    data: Any = None,
    on_round: OnRound | None = None,
    progress: bool = True,
    **functions: Any,
) -> Run:
    """Resume a run from its last finished round, and return it.

    Args:
        run: The run directory.
        model: The run's model, if it is not built in.
        method: The run's method, if it is not built in.
        data: The run's data, if it was an object or has moved.
        on_round: Gets each round's metrics once it is saved. If it returns True, the run stops, unfinished.
        progress: Whether to report on stderr.
        **functions: The run's `combine`, `poison` and `attacks`, where they are not built in.
    """
    if unknown := functions.keys() - {"combine", "poison", "attacks"}:
        raise UsageError(f"A run goes on with its own settings, so leave out {format_list(sorted(unknown))}.")
    opened_run = Run.open(run)
    if opened_run.settings.data == SITES:
        raise UsageError(
            f"This run trains across sites. Resume with: fedtemper coordinator serve DIR --out {run}"
        )

    from fedtemper.workflows.cross_validation import finish_simulation
    from fedtemper.workflows.experiment import check_functions
    from fedtemper.workflows.setup import restore_simulation

    display = create_progress(progress)
    with (
        opened_run.lock(),
        _add_resume_hint(opened_run),
        observe_rounds(display, opened_run, on_round) as observer,
    ):
        if opened_run.is_finished:
            display.print_note(
                f"{opened_run.path} is already finished. To train further: fedtemper train --init {run}"
            )
        else:
            code = UserCode(model, method, find_custom_functions(functions))
            check_functions(opened_run.settings, code)
            finish_simulation(
                opened_run, restore_simulation(opened_run, data, code, display), data, code, observer
            )
        if opened_run.settings.report is not False and not exists(opened_run.report_file):
            write_report(opened_run)
    return opened_run


def load_model(
    run: PathLike,
    *,
    model: ModelObject | None = None,
    operating_point: str | None = None,
    positive_class: str | None = None,
) -> Classifier:
    """Return the trained module, in eval mode: float N,C,H,W in [0, 1] to logits, whose argmax is the class.

    `.classes` names them, and `.probabilities(logits)` gives calibrated probabilities.

    Args:
        run: The run directory.
        model: The run's model, if it is not built in.
        operating_point: Another than the run's, such as "sensitivity=0.95".
        positive_class: The class that it is about, if not the run's.
    """
    checked = validate_settings(
        EvaluationSettings, {"operating_point": operating_point, "positive_class": positive_class}
    )

    from fedtemper.runs.saved_model import load_classifier

    return load_classifier(Run.open(run), model, checked.operating_point, checked.positive_class)


def evaluate(
    subject: nn.Module | PathLike,
    /,
    *,
    model: ModelObject | None = None,
    progress: bool = True,
    **settings: Unpack[EvaluateKeywords],
) -> EvaluationResult:
    """Measure accuracy and robustness, and return the metrics with the keys of result.json.

    Args:
        subject: A run directory, or any module.
        model: The run's model, if it is not built in.
        progress: Whether to report on stderr.
        **settings: Those of `fedtemper evaluate`. A module needs `data`; a run has its own.
    """
    overrides, data, code = separate_objects(settings)
    validate_settings(EvaluationSettings, overrides)

    from fedtemper.workflows.evaluating import evaluate_module, evaluate_run

    if isinstance(subject, str | os.PathLike):
        return evaluate_run(
            Run.open(subject), overrides, data, replace(code, model=model), create_progress(progress)
        )
    return evaluate_module(subject, overrides, data, code, create_progress(progress))


def certify(
    run: PathLike,
    *,
    model: ModelObject | None = None,
    data: Any = None,
    progress: bool = True,
    **settings: Any,
) -> CertificationResult:
    """Certify L2 radii on a run's test images by randomised smoothing (Cohen, Rosenfeld and Kolter, 2019).

    Args:
        run: The directory of a run, best one that trained with the method "smoothing".
        model: The run's model, if it is not built in.
        data: The run's data, if it was an object, has moved, or is a site's.
        progress: Whether to report on stderr.
        **settings: `sigma`, `radii`, `samples`, `draws`, `alpha`, `seed` and `device`.

    Returns:
        `certified`, with the accuracy at each `radius`; the share that `abstained`; and the mean `draws`.
    """
    checked = validate_settings(CertifySettings, settings)

    from fedtemper.workflows.certifying import certify_run

    return certify_run(Run.open(run), checked, data, UserCode(model), create_progress(progress))


def predict(
    run: PathLike,
    files: PathLike | Iterable[PathLike],
    *,
    model: ModelObject | None = None,
    operating_point: str | None = None,
    positive_class: str | None = None,
    data_dir: PathLike | None = None,
    file_column: str | int | None = None,
    window: str | tuple[float, float] | None = None,
    device: str = "auto",
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Classify images, and return each one's `file`, `class`, `probabilities` and whether it is `unfamiliar`.

    A file that cannot be read has None for these, and an `error`.

    Args:
        run: The run directory.
        files: Image files, directories of them, or tables that list them.
        model: The run's model, if it is not built in.
        operating_point: Another than the run's, such as "sensitivity=0.95".
        positive_class: The class that it is about, if not the run's.
        data_dir: Where the files of a table are, if not under its own directory.
        file_column: A table's column of files, by its heading or its number from 1.
        window: The values that become 0 and 1, for high-bit-depth images on another scale than the model's.
        device: "auto", "cpu", "cuda" or "cuda:N".
        progress: Whether to report on stderr.
    """
    from fedtemper.runs.calibration import Calibration
    from fedtemper.workflows.predicting import predict_files

    overrides = {"data_dir": data_dir, "file_column": file_column, "window": window, "device": device}
    chosen, opened_run = validate_settings(EvaluationSettings, merge_settings(overrides)), Run.open(run)
    classifier = load_model(run, model=model, operating_point=operating_point, positive_class=positive_class)
    familiarity = Calibration.load(opened_run).familiarity
    return predict_files(
        classifier,
        opened_run.expected_format,
        familiarity,
        _to_paths(files),
        chosen,
        create_progress(progress),
    )


def export(
    run: PathLike,
    *,
    format: str = "onnx",
    out: PathLike | None = None,
    model: ModelObject | None = None,
    operating_point: str | None = None,
    positive_class: str | None = None,
) -> Path:
    """Write the model as ONNX, checked against onnxruntime, and its model card beside it. Return the path.

    Args:
        run: The run directory.
        format: Only "onnx".
        out: Where to write it, if not to model.onnx in the run directory.
        model: The run's model, if it is not built in.
        operating_point: Another than the run's, such as "sensitivity=0.95".
        positive_class: The class that it is about, if not the run's.
    """
    if format != "onnx":
        raise UsageError(f"--format cannot be {format}. The one format is onnx.")
    path = Path(out or Path(run) / "model.onnx")
    card = path.with_suffix(".card.md")
    if out and (taken := [file for file in (path, card) if exists(file)]):
        raise UsageError(f"{taken[0]} exists. Choose another --out.")

    from fedtemper.models.onnx import export_onnx
    from fedtemper.report.model_card import build_model_card

    classifier = load_model(run, model=model, operating_point=operating_point, positive_class=positive_class)
    text = build_model_card(Run(run), classifier.decision, path.name)
    export_onnx(classifier, path)
    write_text(card, text)
    return path


def inspect(
    data: Any, *, list: bool = False, progress: bool = True, **settings: Unpack[InspectKeywords]
) -> dict[str, Any]:
    """Return what is understood of the data: `classes`, `splits`, `sites`, `patients`, `notes` and more.

    Args:
        data: A built-in name, a path, arrays or a Dataset.
        list: Also return `list`: the `file`, `label`, `site`, `patient` and `split` of each image.
        progress: Whether to report on stderr.
        **settings: How to read the data.
    """
    overrides, data_object, _ = separate_objects({"data": data, **settings})
    checked = validate_settings(DataSettings, overrides)

    from fedtemper.data.loading import load_dataset
    from fedtemper.data.summary import list_images, summarize_dataset

    dataset = load_dataset(checked, data_object, create_progress(progress))
    return summarize_dataset(dataset) | ({"list": list_images(dataset)} if list else {})


def write_report(runs: PathLike | Iterable[PathLike], *, out: PathLike | None = None) -> Path:
    """Write one self-contained HTML page on a run, or on several side by side, and return its path.

    Args:
        runs: Run directories. A single one may be unfinished.
        out: Where to write it, if not to report.html in the run's directory or, for several, this one.
    """
    paths = _to_paths(runs)
    opened_runs = [Run.open(path, finished=len(paths) > 1) for path in paths]

    from fedtemper.report.grouping import group_runs
    from fedtemper.report.page import write_page

    path = Path(out or (opened_runs[0].report_file if len(opened_runs) == 1 else "report.html"))
    write_page(group_runs(opened_runs), path, is_run_report=path == opened_runs[0].report_file)
    return path


def compare(
    *,
    recipes: Sequence[str] | str | None = None,
    seeds: Sequence[int] | str | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    references: Sequence[str] | str | None = None,
    config: PathLike | None = None,
    progress: bool = True,
    **settings: Unpack[TrainKeywords],
) -> dict[str, Any]:
    """Train a grid of runs on the same partitions. Finished runs are not repeated.

    Args:
        recipes: The recipes to compare.
        seeds: The seeds to repeat each with.
        vary: For each setting to vary, its values.
        references: "alone" adds each site by itself, and "pooled" all the data in one place.
        config: A TOML file of settings, which may have a [compare] table.
        progress: Whether to report on stderr.
        **settings: Those of `train`, for every run.

    Returns:
        The study's directory as `out`, `rows` of means and spreads, paired `differences`, and a `verdict`.
    """
    overrides, data, code = separate_objects(settings, config)
    grid = {"recipes": recipes, "seeds": seeds, "vary": vary, "references": references}
    flags = {name: value for name, value in grid.items() if value is not None}
    study = plan_study(overrides, flags, Path(config) if config else None)

    from fedtemper.comparison import run_study

    with open_output_directory(study.out, "study") as out:
        return run_study(study, out.absolute(), data, code, create_progress(progress), train, resume)


def forecast_privacy(**settings: Any) -> dict[str, Any]:
    """Return a private run's `noise_multiplier`, `sampling_rate` and likely `cost`, without training.

    Args:
        **settings: `images` and `dp_epsilon`; and `dp_delta`, `classes`, `rounds` and `round_images`.
    """
    requested = validate_settings(ForecastSettings, settings)

    from fedtemper.privacy.planning import choose_round_units, describe_expected_cost, plan_privacy

    round_units = requested.round_images or choose_round_units(requested.images, 3 * 32 * 32, attack_steps=1)
    config = plan_privacy(
        requested.dp_epsilon,
        requested.dp_delta,
        requested.images,
        round_units,
        requested.rounds,
        unit="image",
    )
    planned = config.model_dump(include={"epsilon", "delta", "noise_multiplier", "sampling_rate"})
    return planned | {"rounds": requested.rounds, "cost": describe_expected_cost(config, requested.classes)}


def local_ensemble(
    run: PathLike,
    client: int,
    *,
    model: ModelObject | None = None,
    method: str | type[Method] | None = None,
    data: Any = None,
) -> nn.Module:
    """Return a client's own predictor, as in the GAN paper (Tsouparopoulos and Koutsopoulos).

    It mixes two copies of the final model, trained for a round on the client's real and synthetic images.

    Args:
        run: A finished run directory.
        client: The client's number, from 0.
        model: The run's model, if it is not built in.
        method: The run's method, if it is not built in.
        data: The run's data, if it was an object or has moved.
    """
    from fedtemper.workflows.local_models import build_local_ensemble

    return build_local_ensemble(Run.open(run, finished=True), client, data, UserCode(model, method))


def _to_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def create_progress(progress: bool) -> Progress:
    from fedtemper.console import ConsoleProgress

    return ConsoleProgress() if progress else SILENT


@contextmanager
def _add_resume_hint(run: Run) -> Iterator[None]:
    """Add the resume command as a note to an interrupt or an OSError."""
    try:
        yield
    except CorruptFileError:
        raise
    except (KeyboardInterrupt, OSError) as error:
        error.add_note(f"Finished rounds are saved. Resume with: {run.format_command('resume')}")
        raise
