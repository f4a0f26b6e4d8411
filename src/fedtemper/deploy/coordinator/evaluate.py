"""`coordinator evaluate`: a finished model, tested on the images of whichever sites are invited now."""

import secrets
import time

from fedtemper.attacks.threat import ThreatModel
from fedtemper.config.arguments import UserCode
from fedtemper.config.resolve import get_default_epsilon
from fedtemper.config.settings import AttackSettings
from fedtemper.config.types import SITES
from fedtemper.data.class_names import find_name
from fedtemper.deploy.coordinator.agreement import merge_subgroups
from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
from fedtemper.deploy.coordinator.federated_evaluator import FederatedEvaluator
from fedtemper.deploy.coordinator.initialization import (
    Summaries,
    build_hello,
    copy_for_each_site,
    count_reference_images,
    find_parent_run_key,
    gather_summaries,
    get_held_out_sizes,
    sum_held_out_sizes,
)
from fedtemper.deploy.coordinator.serve import NOTICE_TIMEOUT_SECONDS, notify_sites_on_error, prepare_sites
from fedtemper.deploy.protocol import Hello, Member, Notice, RunAgreement
from fedtemper.errors import UsageError, format_list
from fedtemper.evaluation.positive_class import resolve_positive_class
from fedtemper.evaluation.result import EvaluationResult
from fedtemper.models.build import compute_model_digest
from fedtemper.runs.calibration import load_decision
from fedtemper.runs.directory import Run
from fedtemper.runs.saved_model import load_saved_state
from fedtemper.storage import write_json
from fedtemper.tensors import read_tensors
from fedtemper.workflows.experiment import load_experiment
from fedtemper.workflows.spec import RunSpec


def evaluate_at_sites(
    run: Run, attack: AttackSettings, code: UserCode, dispatcher: RequestDispatcher, policy: WaitPolicy
) -> EvaluationResult:
    """Evaluate the model of `run` at the invited sites, store the pooled result, and return it."""
    experiment, run_key = load_experiment(run, code), secrets.token_hex(16)
    load_saved_state(experiment.network, read_tensors(run.model_file)[0], run)
    decision = load_decision(run, attack.operating_point, attack.positive_class)
    spec = _override_spec(
        experiment.spec, attack, secure_sum=len(dispatcher.transport.list_invited_sites()) > 1
    )
    reading = run.settings.model_copy(update={**spec.format.to_size_settings(), "init": None, "window": None})

    def build_site_hello(site: str) -> Hello:
        local = {"inherited_format": run.expected_format, "earlier_run": find_parent_run_key(run, site)}
        terms = {"is_evaluation": True, "secure_sum": spec.schedule.secure_sum}
        return build_hello(reading, site, run_key).model_copy(update=local | terms)

    def check_classes(summaries: Summaries) -> None:
        for site, summary in summaries.items():
            if unknown := [name for name in summary.classes if not find_name(name, spec.classes)]:
                raise UsageError(
                    f"The model has no class {format_list(unknown)}, which {site} has. "
                    f"Its classes are {format_list(spec.classes)}."
                )

    with notify_sites_on_error(dispatcher, can_resume=lambda: False):
        summaries = gather_summaries(dispatcher, build_site_hello, {"classes": check_classes})
        check_classes(summaries)
        common = RunAgreement(
            run_key=run_key,
            spec=spec,
            model_digest=compute_model_digest(experiment.network, spec.channels_last),
            members=tuple(
                Member(name=site, train_images=0, key=local.key) for site, local in summaries.items()
            ),
            held_out=sum_held_out_sizes(get_held_out_sizes(summaries)),
            subgroups=merge_subgroups(summaries) if spec.schedule.secure_sum else (),
            is_evaluation=True,
            filter_image_count=count_reference_images(run),
            matches_patients=all(summary.shares_patient_ids for summary in summaries.values()),
            client=0,
        )
        agreements = copy_for_each_site(common, {site: find_parent_run_key(run, site) for site in summaries})
        dispatcher.members = agreements.keys()
        prepare_sites(run, experiment, agreements, dispatcher)
        evaluator = FederatedEvaluator(
            dispatcher, agreements, policy, get_held_out_sizes(summaries), decision
        )
        result = evaluator.assess(run, experiment.create_trainer().flat.copy_weights())
    if run.settings.data != SITES:
        result["warnings"]["unchecked"] = (
            "This model was trained in a simulation. Only a site that gave that run as --init has left its "
            "training images out."
        )
    elif absent_sites := [site for site in run.info["clients"] if site not in summaries]:
        result["warnings"]["unchecked"] = (
            f"The test images were not compared with the training images of {format_list(absent_sites)}, "
            "which did not take part."
        )
    run.evaluations.mkdir(exist_ok=True)
    name = f"sites-{time.strftime('%Y%m%d-%H%M%S')}-{run_key[:6]}.json"
    write_json(run.evaluations / name, {**result, "data": "the sites' images"})
    dispatcher.notify_all(Notice(reason="evaluated"), NOTICE_TIMEOUT_SECONDS)
    return result


def _override_spec(trained: RunSpec, attack: AttackSettings, secure_sum: bool) -> RunSpec:
    """Return the spec `trained` with the threat model and evaluation settings of `attack`."""
    norm = attack.norm or trained.threat.norm
    usual = trained.threat.epsilon if norm == trained.threat.norm else get_default_epsilon(SITES, norm)
    evaluation = attack.model_dump(include={"attacks", "samples"})
    evaluation |= attack.model_dump(include={"seed"}, exclude_unset=True)
    decision = attack.model_dump(include={"prevalence"}, exclude_none=True)
    if attack.positive_class:
        decision["positive_class"] = resolve_positive_class(trained.classes, attack.positive_class)
    changes = {
        "threat": ThreatModel(usual if attack.epsilon is None else attack.epsilon, norm),
        "evaluation": trained.evaluation.model_copy(update=evaluation),
        "decision": trained.decision.model_copy(update=decision),
        "schedule": trained.schedule.model_copy(update={"secure_sum": secure_sum}),
    }
    return trained.model_copy(update=changes)
