"""Runs the remaining rounds on any engine, and saves the model."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fedtemper.config.resolve import to_toml
from fedtemper.config.settings import Settings
from fedtemper.evaluation.result import MonitoringResult, build_monitoring_result
from fedtemper.federation.aggregation.base import Engine
from fedtemper.federation.messages import NO_THREAT, TrainMetrics
from fedtemper.federation.rounds import RoundSummary, Server, ServerState
from fedtemper.federation.trainer import Trainer
from fedtemper.hardware import count_available_cores, use_torch_threads
from fedtemper.metrics.counts import EvalCounts
from fedtemper.models.backbone import BackboneClassifier, get_pretrained_state, get_saved_state
from fedtemper.progress import Progress
from fedtemper.runs.checkpoint import load_checkpoint, save_checkpoint
from fedtemper.runs.directory import Run
from fedtemper.runs.migrations import FORMAT_VERSION
from fedtemper.storage import create_corruption_error, exists, write_json, write_text
from fedtemper.tensors import write_tensors
from fedtemper.workflows.calibrating import ComputeStatistics, calibrate, keep_if_best
from fedtemper.workflows.experiment import Experiment
from fedtemper.workflows.spec import RunSpec

Monitor = Callable[[Trainer, int], EvalCounts | None]  # after that round, if any client responds


def begin_run(
    run: Run, settings: Settings, experiment: Experiment, data_info: dict[str, Any], progress: Progress
) -> None:
    """Write a new run's initial weights and metadata.

    `data_info` has the entries of run.json about the data.
    """
    network = experiment.network
    if isinstance(network, BackboneClassifier) and not (settings.fold and exists(run.backbone_file)):
        write_tensors(run.backbone_file, get_pretrained_state(network))
    if not experiment.spec.is_head_pending:
        write_tensors(run.initial_file, get_saved_state(network))
    write_run_metadata(run, settings, experiment, data_info)
    spec, clients = experiment.spec, data_info["clients"]
    progress.print_note(
        f"{run.path}: {spec.recipe} with {spec.model.model} on {len(clients)} clients; "
        f"{sum(clients.values()):,} images ({spec.format}) of {len(spec.classes)} classes; "
        f"{spec.runtime.device}, {spec.runtime.precision}."
    )
    for note in experiment.notes:
        progress.print_note(note)


def write_run_metadata(
    run: Run, settings: Settings, experiment: Experiment, data_info: dict[str, Any]
) -> None:
    """Write run.json and then config.toml, which marks the run as started."""
    spec, resolved = experiment.spec, experiment.spec.to_settings(settings)
    overruled = {name: value for name, value in settings if value not in (None, getattr(resolved, name))}
    info = {
        "format_version": FORMAT_VERSION,
        "classes": spec.classes,
        "format": spec.format.model_dump(),
        "parameters": experiment.profile.parameters,
        "channels_last": spec.channels_last,
        "overruled": overruled,
        "privacy": spec.privacy.model_dump() if spec.privacy else None,
        **({"backbone": spec.backbone.model_dump(mode="json")} if spec.backbone else {}),
        "notes": experiment.notes,
    }
    write_json(run.info_file, info | data_info)
    write_text(run.config_file, to_toml(resolved))


def train_model(
    run: Run,
    experiment: Experiment,
    engine: Engine,
    monitor: Monitor,
    compute_statistics: ComputeStatistics,
    progress: Progress,
) -> tuple[Trainer, ServerState]:
    """Train the rounds that are left, saving each, and calibrate.

    Returns:
        The server's copy of the model, which holds the final weights, and the last state.
    """
    spec, model = experiment.spec, experiment.create_trainer()
    server = experiment.create_server(model.flat, engine.sizes)
    state = _load_or_create_state(run, experiment, server, model, engine)
    rounds, split, accuracy = spec.schedule.rounds, run.info["monitored_split"], ""
    with (
        progress.track_task(
            "round", rounds, state.round, server.planner.estimate_round_image_counts()
        ) as advance,
        use_torch_threads(min(count_available_cores(), spec.runtime.workers * spec.runtime.threads)),
    ):
        started = time.perf_counter()
        was_lost = any(not line["images"] for line in run.metrics()[-1:])
        results = (
            _list_probe_rounds(state, spec, engine) if spec.is_probe else server.run_rounds(state, engine)
        )
        for state, summary in results:
            line = _build_metrics_line(state.round, summary, time.perf_counter() - started)
            if was_lost or spec.privacy or spec.is_probe:  # the sites have blurred the loss, or send none
                line["loss"] = None
            was_lost = not summary.metrics.images
            if state.round % spec.evaluation.eval_every == 0 or state.round == rounds:
                model.flat.load(state.broadcast)
                if counts := monitor(model, state.round):
                    if not math.isfinite(counts.loss):
                        raise server.create_divergence_error(state.round)
                    line |= (monitored := build_monitoring_result(counts))
                    if spec.decision.calibrate and split == "validation":
                        keep_if_best(run, spec, model, counts, state.round, progress)
                    accuracy = _format_accuracy(monitored, split, is_attacked=spec.threat.epsilon > 0)
            if state.attack_scheduler.steps > summary.attack_steps:
                progress.print_note(
                    f"Round {state.round}: a stronger attack finds errors that the training attack misses, "
                    f"so it now takes {state.attack_scheduler.steps} steps."
                )
            run.append_metrics(line)
            save_checkpoint(run.checkpoint_file, state, engine.states, spec.channels_last)
            progress.on_round_saved(line)
            advance(1, f"loss {line['loss']:.3f}{accuracy}" if line["loss"] is not None else accuracy)
            started = time.perf_counter()
    model.flat.load(state.broadcast)
    if spec.decision.calibrate:
        calibrate(run, spec, model, (lambda _: None) if spec.privacy else compute_statistics, progress)
    write_tensors(run.model_file, get_saved_state(model.network))
    return model, state


def _list_probe_rounds(
    state: ServerState, spec: RunSpec, engine: Engine
) -> list[tuple[ServerState, RoundSummary]]:
    """Return the remaining rounds of a probe. Their sums were taken when its head was fitted."""
    summary = RoundSummary(NO_THREAT, 0, TrainMetrics(images=sum(size.real for size in engine.sizes)))
    return [(replace(state, round=index + 1), summary) for index in range(state.round, spec.schedule.rounds)]


def _load_or_create_state(
    run: Run, experiment: Experiment, server: Server, model: Trainer, engine: Engine
) -> ServerState:
    """Return the checkpoint's state, or else the initial one.

    Drop any line of metrics that has no checkpoint.
    """
    spec, state = experiment.spec, server.create_initial_state(model.flat.copy_weights())
    if exists(run.checkpoint_file):
        state, engine.states = load_checkpoint(run.checkpoint_file, model.device, spec.channels_last)
    elif spec.model.model == "dcgan" and spec.synthesis.discriminator_start and not run.settings.init:
        state = server.start_from_trunks(state, engine)
    # A round's line is written before its checkpoint, so there may be one too many.
    lines = run.metrics(state.round)
    if len(lines) < state.round:
        raise create_corruption_error(run.metrics_file, f"it has {len(lines)} of {state.round} rounds")
    write_text(run.metrics_file, "".join(json.dumps(line) + "\n" for line in lines))
    return state


def _build_metrics_line(round_number: int, summary: RoundSummary, seconds: float) -> dict[str, Any]:
    metrics = summary.metrics
    return {
        "round": round_number,
        "loss": metrics.loss / metrics.images if metrics.images else None,
        "images": metrics.images,
        "seconds": seconds,
        "epsilon": summary.threat.epsilon,
        "attack_steps": summary.attack_steps,
        "probe_errors": [metrics.broken_by_training_attack, metrics.broken_by_any_attack],
    }


def _format_accuracy(line: MonitoringResult, split: str, *, is_attacked: bool) -> str:
    parts = [f"natural {line['natural']:.1%} of {line['natural_images']}"]
    if line["balanced"] is not None:
        parts.append(f"balanced {line['balanced']:.1%}")
    if line["collapsed"]:
        parts.append("collapsed to one class")
    elif is_attacked:
        parts.append(f"PGD-7 {line['robust']:.1%} of {line['robust_images']}")
    return f"  {split}: " + ", ".join(parts)
