"""`coordinator serve`: the ordinary round loop and run directory, with sites for clients and no data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from fedtemper.config.arguments import UserCode
from fedtemper.config.resolve import validate_settings
from fedtemper.config.settings import SIMULATION_ONLY, Settings
from fedtemper.config.types import SITES, split_comma_list
from fedtemper.deploy.coordinator.backbone_transfer import send_backbone
from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
from fedtemper.deploy.coordinator.federated_evaluator import FederatedEvaluator, NoMetricsError
from fedtemper.deploy.coordinator.head_fitting import fit_head_at_sites
from fedtemper.deploy.coordinator.initialization import build_agreements, initialize_run
from fedtemper.deploy.coordinator.pooling import pool_site_data
from fedtemper.deploy.coordinator.remote import RemoteEngine
from fedtemper.deploy.protocol import (
    Finish,
    Notice,
    Prepare,
    Prepared,
    RunAgreement,
    TensorPayload,
    build_requests,
)
from fedtemper.errors import DivergedError, UsageError, format_list, to_cli_flag
from fedtemper.models.backbone import BackboneClassifier
from fedtemper.models.parameter_partition import ParameterPartition
from fedtemper.privacy.roster import compute_fingerprint
from fedtemper.progress import Progress
from fedtemper.runs.calibration import Calibration, load_decision
from fedtemper.runs.directory import Run, resolve_with_init
from fedtemper.runs.migrations import get_overridden_settings
from fedtemper.runs.result import write_result
from fedtemper.runs.tracking import observe_rounds, require_tracker
from fedtemper.storage import exists
from fedtemper.synthesis.quality import GanQuality
from fedtemper.tensors import read_tensors, write_tensors
from fedtemper.workflows.clients import report_on_gan
from fedtemper.workflows.experiment import Experiment, load_experiment
from fedtemper.workflows.training import train_model

NOTICE_TIMEOUT_SECONDS = 30
_PAUSE_NOTICE_TIMEOUT_SECONDS = 3


def resolve_serve_settings(overrides: dict[str, Any], run: Run) -> Settings:
    """Return the settings of a new run, or those stored in `run` after checking that
    `overrides` match them.
    """
    if misplaced := [to_cli_flag(name) for name in overrides if name in SIMULATION_ONLY]:
        raise UsageError(
            f"The coordinator has no data, so leave out {format_list(misplaced)}. Sites choose their own."
        )
    if any(":" in name for name in split_comma_list(overrides.get("attacks", ()))):
        raise UsageError("Your own --attacks would have to run at the sites, so they are for simulations.")
    requested = resolve_with_init(overrides | {"data": SITES, "partition": "by-site"})
    require_tracker(requested.tracker)
    if not run.is_started or run.settings.data != SITES:
        run.validate_unused()
        return requested
    stored = run.settings
    first_requested = validate_settings(Settings, dict(stored) | get_overridden_settings(run.info, requested))
    changed = [
        to_cli_flag(name)
        for name in sorted(overrides.keys() - {"out"})
        if getattr(requested, name) not in (getattr(stored, name), getattr(first_requested, name), "auto")
    ]
    if changed:
        raise UsageError(
            f"{run.path} began with another {format_list(changed)}. Leave that out, or choose another --out."
        )
    return stored


def serve(
    run: Run,
    settings: Settings,
    code: UserCode,
    dispatcher: RequestDispatcher,
    policy: WaitPolicy,
    distinct_classes: bool = False,
) -> None:
    """Start a run, or go on with it from its checkpoint, and hand out its model."""
    with notify_sites_on_error(dispatcher, lambda: run.is_started):
        if run.is_started:
            experiment = load_experiment(run, code)
        else:
            experiment = initialize_run(run, settings, code, dispatcher, distinct_classes)
        agreements = build_agreements(run, experiment)
        dispatcher.members = agreements.keys()
        _ensure_sites_are_prepared(run, experiment, agreements, dispatcher, policy)
        if not run.is_finished:
            if experiment.spec.is_head_pending:
                experiment = fit_head_at_sites(run, experiment, agreements, dispatcher)
                agreements = build_agreements(run, experiment)
            with observe_rounds(dispatcher.progress, run) as progress:
                _train_and_assess(run, experiment, agreements, dispatcher, policy, progress)
        _distribute_model(run, agreements, dispatcher)


def _ensure_sites_are_prepared(
    run: Run,
    experiment: Experiment,
    agreements: dict[str, RunAgreement],
    dispatcher: RequestDispatcher,
    policy: WaitPolicy,
) -> None:
    """Prepare the sites for a new run. Later, only replace a copy of the backbone that a site has lost."""
    if not (run.is_finished or exists(run.checkpoint_file) or "head_seconds" in run.info):
        responses = prepare_sites(run, experiment, agreements, dispatcher)
        _record_gans(run, responses, agreements, dispatcher.progress)
    elif exists(run.backbone_file):
        policy = WaitPolicy(0, NOTICE_TIMEOUT_SECONDS) if run.is_finished else policy
        send_backbone(run.backbone_file, agreements, dispatcher, policy)


def _train_and_assess(
    run: Run,
    experiment: Experiment,
    agreements: dict[str, RunAgreement],
    dispatcher: RequestDispatcher,
    policy: WaitPolicy,
    progress: Progress,
) -> None:
    """Run the remaining rounds at the sites, evaluate the model there, and write the result."""
    evaluator = FederatedEvaluator(dispatcher, agreements, policy, run.info.get("held_out", {}))
    model, _ = train_model(
        run,
        experiment,
        RemoteEngine(dispatcher, agreements, policy),
        lambda model, round_number: evaluator.monitor(model.flat.copy_weights(), round_number),
        evaluator.collect_feature_statistics,
        progress,
    )
    try:
        write_result(
            run, replace(evaluator, decision=load_decision(run)).assess(run, model.flat.copy_weights())
        )
    except NoMetricsError as error:
        _distribute_model(run, agreements, dispatcher)
        error.add_note(f"The model is in {run.path} and at the sites all the same.")
        raise


@contextmanager
def notify_sites_on_error(dispatcher: RequestDispatcher, can_resume: Callable[[], bool]) -> Iterator[None]:
    """If the block raises, tell the sites whether to leave or to wait for the run to resume."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, DivergedError):
            notice, seconds = Notice(reason="diverged"), NOTICE_TIMEOUT_SECONDS
        elif isinstance(error, Exception) and not can_resume():
            notice, seconds = Notice(reason="set-up"), NOTICE_TIMEOUT_SECONDS
        else:
            notice, seconds = Notice(reason="paused"), _PAUSE_NOTICE_TIMEOUT_SECONDS
        with suppress(Exception):  # the transport may be what failed
            dispatcher.notify_all(notice, seconds)
        raise


def prepare_sites(
    run: Run, experiment: Experiment, agreements: dict[str, RunAgreement], dispatcher: RequestDispatcher
) -> dict[str, Prepared]:
    """Let the sites check for duplicates, send the frozen weights, and wait for their GANs."""
    if roster := next(iter(agreements.values())).roster:
        dispatcher.progress.print_note(
            f"Only sums over sites arrive here. Roster {compute_fingerprint(roster)}."
        )
    else:
        dispatcher.progress.print_note(
            "There is no secure aggregation: each site's own updates and metrics arrive here."
        )
    pool_site_data(agreements, dispatcher)
    if has_backbone := isinstance(experiment.network, BackboneClassifier):
        send_backbone(run.backbone_file, agreements, dispatcher, WaitPolicy())
    frozen = {} if has_backbone else ParameterPartition.from_network(experiment.network).frozen
    requests = build_requests(Prepare, agreements, agreements, TensorPayload(frozen))
    return dispatcher.request_all(
        "Preparing", requests, lambda _, message: Prepared(**message.body), WaitPolicy()
    )


def _record_gans(
    run: Run, responses: dict[str, Prepared], agreements: dict[str, RunAgreement], progress: Progress
) -> None:
    reports = [
        report_on_gan(site, agreements[site].local_member.size, GanQuality(response.gan_verdict), progress)
        for site, response in responses.items()
        if response.gan_verdict
    ]
    if reports:
        write_tensors(run.synthesis_file, {}, reports)


def _distribute_model(run: Run, agreements: dict[str, RunAgreement], dispatcher: RequestDispatcher) -> None:
    payload = TensorPayload(read_tensors(run.model_file)[0])
    requests = build_requests(Finish, agreements, agreements, payload, calibration=Calibration.load(run))
    served = dispatcher.request_all(
        "Handing out the model", requests, lambda *_: None, WaitPolicy(0, NOTICE_TIMEOUT_SECONDS)
    )
    if missed := [site for site in dispatcher.select_invited(agreements) if site not in served]:
        dispatcher.progress.print_note(
            f"{format_list(missed)} may not have the final model. "
            f"To hand it out, serve again with --out {run.path}."
        )
