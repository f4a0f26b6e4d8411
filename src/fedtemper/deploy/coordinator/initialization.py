"""Collects the sites' summaries before round one, and writes the run directory."""

import secrets
from collections.abc import Callable
from typing import Any

from fedtemper.config.arguments import UserCode
from fedtemper.config.resolved import SynthesisConfig
from fedtemper.config.settings import Settings
from fedtemper.deploy.coordinator.agreement import (
    choose_monitored_split,
    get_required_group_size,
    merge_classes,
    merge_formats,
    merge_subgroups,
)
from fedtemper.deploy.coordinator.class_name_validation import validate_class_names
from fedtemper.deploy.coordinator.dispatcher import FollowUp, RequestDispatcher, WaitPolicy
from fedtemper.deploy.protocol import DataSummary, Hello, Member, Message, Notice, RunAgreement
from fedtemper.errors import UsageError, format_list
from fedtemper.federation.estimator import MIN_IMAGE_COUNT
from fedtemper.models.build import compute_model_digest
from fedtemper.privacy.roster import check_signature
from fedtemper.runs.directory import Run, get_inherited_format
from fedtemper.synthesis.amounts import choose_synthetic_counts
from fedtemper.workflows.auto_settings import DataStatistics
from fedtemper.workflows.experiment import Experiment, create_experiment
from fedtemper.workflows.setup import INIT_BREAKS_PRIVACY
from fedtemper.workflows.training import begin_run

Summaries = dict[str, DataSummary]
Checks = dict[str, Callable[[Summaries], object]]  # keyed by the error code sent if one raises UsageError


def initialize_run(
    run: Run,
    settings: Settings,
    code: UserCode,
    dispatcher: RequestDispatcher,
    distinct_classes: bool = False,
) -> Experiment:
    """Wait for every invited site, resolve the run's settings, and write its directory."""
    run_key, inherited = secrets.token_hex(16), get_inherited_format(settings)
    window = settings.window or (inherited.window if inherited else None)
    if (
        settings.dp_epsilon
        and settings.init
        and any(
            find_parent_run_key(Run(settings.init), site)
            for site in dispatcher.transport.list_invited_sites()
        )
    ):
        raise UsageError(INIT_BREAKS_PRIVACY)
    if settings.secure_sum is not False:
        settings = settings.model_copy(
            update={"secure_sum": len(dispatcher.transport.list_invited_sites()) > 1}
        )
    checks: Checks = {"intensity": lambda received: merge_formats(received, window)}
    if not distinct_classes:
        checks["classes"] = lambda received: validate_class_names(
            {s: site_summary.classes for s, site_summary in received.items()}
        )
    summaries = gather_summaries(dispatcher, lambda site: build_hello(settings, site, run_key), checks)
    image_format, classes = merge_formats(summaries, window), merge_classes(summaries, distinct_classes)
    if settings.secure_sum:
        _check_group(summaries, settings.participation)
    split, monitored = choose_monitored_split(summaries, bool(settings.secure_sum))
    sizes = {site: summary.train_images for site, summary in summaries.items()}
    settings = settings.model_copy(update={"clients": len(sizes)})
    experiment = create_experiment(
        settings,
        code,
        DataStatistics(
            classes,
            image_format,
            list(sizes.values()),
            monitored,
            split == "validation",
            *_merge_privacy_units(summaries),
        ),
    )
    experiment.notes.append(f"Classes: {format_list(classes, max_count=30)}.")
    data_info = {
        "data": "the sites' data",
        "run_key": run_key,
        "monitored_split": split,
        "clients": sizes,
        "held_out": get_held_out_sizes(summaries),
        "filter_image_count": sum(
            site_summary.train_images + site_summary.validation_images for site_summary in summaries.values()
        )
        + (count_reference_images(Run(settings.init)) if settings.init else 0),
        "matches_patients": all(summary.shares_patient_ids for summary in summaries.values()),
        "subgroups": merge_subgroups(summaries) if settings.secure_sum else [],
        "earlier_runs": {
            site: find_parent_run_key(Run(settings.init), site) if settings.init else None
            for site in summaries
        },
        "roster": {site: summary.key.model_dump() for site, summary in summaries.items() if summary.key},
    }
    begin_run(run, settings, experiment, data_info, dispatcher.progress)
    return experiment


def build_agreements(run: Run, experiment: Experiment) -> dict[str, RunAgreement]:
    """Return each site's agreement for `run`, by site name."""
    info, spec = run.info, experiment.spec
    synthetic = choose_synthetic_counts(list(info["clients"].values()), spec.synthesis)
    members = tuple(
        Member(
            name=site,
            train_images=size,
            synthetic_images=synthetic_count,
            key=info.get("roster", {}).get(site),
        )
        for (site, size), synthetic_count in zip(info["clients"].items(), synthetic, strict=True)
    )
    common = RunAgreement(
        run_key=info["run_key"],
        spec=spec,
        model_digest=compute_model_digest(experiment.network, spec.channels_last),
        members=members,
        monitored_split=info["monitored_split"],
        held_out=sum_held_out_sizes(info.get("held_out", {})),
        subgroups=info.get("subgroups", ()),
        filter_image_count=info.get("filter_image_count", 0),
        matches_patients=info.get("matches_patients", False),
        client=0,
    )
    return copy_for_each_site(common, info.get("earlier_runs", {}))


def copy_for_each_site(
    common: RunAgreement, parent_run_keys: dict[str, str | None]
) -> dict[str, RunAgreement]:
    return {
        member.name: common.model_copy(
            update={"client": client, "earlier_run": parent_run_keys.get(member.name)}
        )
        for client, member in enumerate(common.members)
    }


def get_held_out_sizes(summaries: Summaries) -> dict[str, dict[str, int]]:
    return {
        site: {"validation": site_summary.validation_images, "test": site_summary.test_images}
        for site, site_summary in summaries.items()
    }


def sum_held_out_sizes(held_out: dict[str, dict[str, int]]) -> dict[Any, int]:
    return {split: sum(sizes[split] for sizes in held_out.values()) for split in ("validation", "test")}


def build_hello(settings: Settings, site: str, run_key: str) -> Hello:
    """Return the first request to `site`, which asks for a summary of its data."""
    return Hello(
        run_key=run_key,
        secure_sum=settings.secure_sum is not False,
        calibrate=settings.calibrate,
        is_private=bool(settings.dp_epsilon) and not settings.dp_seeded,
        model=settings.model,
        method=settings.method,
        image_size=settings.image_size,
        max_side=settings.max_side,
        channels=settings.channels,
        window=settings.window,
        synthesis=SynthesisConfig.from_settings(settings),
        deterministic=settings.deterministic,
        inherited_format=get_inherited_format(settings),
        earlier_run=find_parent_run_key(Run(settings.init), site) if settings.init else None,
    )


def gather_summaries(
    dispatcher: RequestDispatcher, hello: Callable[[str], Hello], checks: Checks
) -> Summaries:
    """Return the summary of every invited site.

    A site that runs `--check` gets the result of `checks` instead.
    """
    joined: Summaries = {}
    received: Summaries = {}

    def read(site: str, message: Message) -> DataSummary | FollowUp:
        summary, request = DataSummary(**message.body), hello(site)
        if summary.train_images < MIN_IMAGE_COUNT and not request.is_evaluation:
            raise ValueError("it has too few images")
        received[site] = summary
        if summary.is_trial:
            others = {name: received[name] for name in dispatcher.select_invited(received)}
            return FollowUp(_run_checks(site, others, checks, dispatcher).to_message())
        if request.secure_sum:
            if summary.key is None:
                raise ValueError("it has no key")
            check_signature(request.run_key, site, summary.key)
        return summary

    while missing := [site for site in dispatcher.transport.list_invited_sites() if site not in joined]:
        joined |= dispatcher.request_all(
            "Joining", {site: hello(site).to_message() for site in missing}, read, WaitPolicy()
        )
    if not (
        summaries := {
            site: joined[site] for site in dispatcher.transport.list_invited_sites() if site in joined
        }
    ):
        raise UsageError("Every invitation was revoked.")
    return summaries


def find_parent_run_key(start: Run, site: str) -> str | None:
    """Return the key of the last deployment that trained the model of `start` with `site`."""
    info = start.info
    return info.get("run_key") if site in info["clients"] else info.get("earlier_runs", {}).get(site)


def _run_checks(site: str, received: Summaries, checks: Checks, dispatcher: RequestDispatcher) -> Notice:
    for reason, check in checks.items():
        try:
            check(received)
        except UsageError as error:
            dispatcher.progress.print_note(f"{site} has checked its data. {error}")
            return Notice.model_validate({"reason": reason})
    dispatcher.progress.print_note(f"{site} has checked its data, which fits that of the sites heard so far.")
    return Notice(reason="fits")


def count_reference_images(run: Run) -> int:
    """Return about how many images shaped the model of `run`, in its `--init` ancestors too."""
    return run.info.get("filter_image_count") or round(1.2 * sum(run.info["clients"].values()))


def _merge_privacy_units(summaries: Summaries) -> tuple[str, int]:
    """Return the name of the sites' privacy units, and how many of them are trained on."""
    units = sorted({summary.privacy_unit for summary in summaries.values()})
    name = units[0] if len(units) == 1 else f"{' or '.join(units)}, depending on the site"
    return name, sum(summary.train_units or summary.train_images for summary in summaries.values())


def _check_group(summaries: Summaries, participation: float) -> None:
    sites, min_site_count = (
        max(1, round(participation * len(summaries))),
        get_required_group_size(summaries.values(), len(summaries)),
    )
    if sites < min_site_count:
        raise UsageError(
            f"A round would sum {sites} of the sites, and some join no sum of under {min_site_count} (their "
            "--least-sites). Invite more sites, or raise --participation."
        )
