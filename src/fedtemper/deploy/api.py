"""The Python interface of the `coordinator` and `site` commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedtemper.api import PathLike, create_progress, write_report
from fedtemper.config.arguments import separate_objects
from fedtemper.config.resolve import validate_settings
from fedtemper.config.settings import FORMAT_SETTINGS, AttackSettings, ServeSettings, SiteSettings
from fedtemper.deploy import flower  # first, to say so at once if the extra is missing
from fedtemper.deploy.credentials import CoordinatorDirectory, Invitation
from fedtemper.deploy.status import Status, StatusFile
from fedtemper.errors import UsageError, format_list
from fedtemper.runs.directory import Run, open_output_directory
from fedtemper.storage import exists

if TYPE_CHECKING:
    from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
    from fedtemper.evaluation.result import EvaluationResult


def init(folder: PathLike, *, address: str) -> None:
    """Make a coordinator's directory, with its certificates.

    Args:
        directory: Where to make it.
        address: The HOST:PORT at which sites will reach the coordinator.
    """
    CoordinatorDirectory(folder).create(address)


def invite(folder: PathLike, name: str, *, out: PathLike | None = None) -> Path:
    """Write a site's invitation, which only its owner can read, and return its path.

    Args:
        directory: The coordinator's directory.
        name: The site's name.
        out: Where to write it, if not to NAME.invite.
    """
    path = Path(out or f"{name}.invite")
    CoordinatorDirectory.open(folder).invite(name, path)
    return path


def revoke(folder: PathLike, name: str) -> None:
    """Shut a site out, within a second if the coordinator is serving.

    Args:
        directory: The coordinator's directory.
        name: The site's name.
    """
    CoordinatorDirectory.open(folder).revoke(name)


def status(folder: PathLike) -> Status:
    """Return the coordinator's `state`, `run`, `round`, `sites`, whom it is `awaiting`, and `seconds_left`.

    Args:
        directory: The coordinator's directory.
    """
    return StatusFile(CoordinatorDirectory.open(folder)).read()


def serve(folder: PathLike, *, config: PathLike | None = None, progress: bool = True, **settings: Any) -> Run:
    """Train across the invited sites, and return the run. An interrupted one resumes from its checkpoint.

    Args:
        directory: The coordinator's directory.
        config: A TOML file of settings.
        progress: Whether to report on stderr.
        **settings: Those of `train` that are not about data, and `listen`, `timeout`, `quorum` and
            `distinct_classes`.
    """
    overrides, _, code = separate_objects(settings, config)
    directory = CoordinatorDirectory.open(folder)
    options, status_file = _pop_serve_settings(directory, overrides), StatusFile(directory)

    from fedtemper.deploy.coordinator import serve as coordinator

    with open_output_directory(
        overrides.get("out") or status_file.find_interrupted_run(), "federation"
    ) as path:
        run = Run(path)
        checked = coordinator.resolve_serve_settings(overrides, run)
        if run.is_started:
            code = code.with_named_code({name: getattr(checked, name) for name in overrides})
        try:
            with (
                _open_dispatcher(directory, options, status_file, progress) as (dispatcher, policy),
                run.lock(),
                status_file.track_training(run),
            ):
                if run.is_started:
                    dispatcher.progress.print_note(f"Resuming {run.path}, after round {len(run.metrics())}.")
                coordinator.serve(run, checked, code, dispatcher, policy, options.distinct_classes)
        except (KeyboardInterrupt, OSError) as error:
            error.add_note("The same command resumes this run.")
            raise
    if run.settings.report is not False:
        write_report(run)
    return run


def evaluate(
    folder: PathLike, run: PathLike, *, progress: bool = True, **settings: Any
) -> "EvaluationResult":
    """Test a finished model at the invited sites, new ones included, and return the pooled metrics.

    Args:
        directory: The coordinator's directory.
        run: The model's run directory.
        progress: Whether to report on stderr.
        **settings: `attacks`, `samples`, `epsilon`, `norm`, `seed`, `operating_point`, `positive_class` and
            `prevalence`; `listen`, `timeout` and `quorum`; and the run's `model` and `method` if they are not
            built in.
    """
    overrides, _, code = separate_objects(settings)
    directory, finished = (
        CoordinatorDirectory.open(folder),
        Run.open(run, finished=not exists(Run(run).model_file)),
    )
    options, code = _pop_serve_settings(directory, overrides), code.with_named_code(overrides)
    attack = validate_settings(
        AttackSettings, {k: v for k, v in overrides.items() if k not in ("model", "method")}
    )

    if code.functions:
        raise UsageError("A site runs no attack that a coordinator names. Use `evaluate` at the site.")

    from fedtemper.deploy.coordinator.evaluate import evaluate_at_sites

    with (
        _open_dispatcher(directory, options, StatusFile(directory), progress) as (dispatcher, policy),
        finished.lock(),
    ):
        result = evaluate_at_sites(finished, attack, code, dispatcher, policy)
    write_report(finished)
    return result


def _pop_serve_settings(directory: CoordinatorDirectory, overrides: dict[str, Any]) -> ServeSettings:
    """Remove the serving settings from `overrides`, and return them validated."""
    options = validate_settings(
        ServeSettings, {name: overrides.pop(name) for name in ServeSettings.model_fields if name in overrides}
    )
    if not (invited := directory.load_site_keys()):
        raise UsageError(f"No site is invited. Run: fedtemper coordinator invite {directory.path} NAME")
    if options.quorum and not options.timeout:
        raise UsageError("--quorum needs a --timeout, after which that many sites are enough.")
    if options.quorum and options.quorum > len(invited):
        raise UsageError(f"--quorum should be at most the number of sites ({len(invited)}).")
    return options


@contextmanager
def _open_dispatcher(
    directory: CoordinatorDirectory, options: ServeSettings, status_file: StatusFile, progress: bool
) -> Iterator[tuple["RequestDispatcher", "WaitPolicy"]]:
    from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
    from fedtemper.deploy.flower.coordinator_transport import open_transport

    display, invited = create_progress(progress), list(directory.load_site_keys())
    with status_file.lock(), open_transport(directory, options.listen) as transport:
        display.print_note(f"Serving at {directory.address} for {format_list(invited)}.")
        policy = WaitPolicy(options.quorum or len(invited) // 2 + 1, options.timeout)
        yield RequestDispatcher(transport, display, status_file.observe), policy


def join(invitation: PathLike, *, check: bool = False, progress: bool = True, **settings: Any) -> Run | None:
    """Train at this site until the run ends, and return the directory with the final model.

    Args:
        invitation: This site's invitation.
        check: Only look for what would stop the run, and return None.
        progress: Whether to report on stderr.
        **settings: `data` and how to read it, `out`, `init`, `device`, `precision`, `threads`; `allow_plain`,
            `least_sites`, `share_figures`, `max_dp_epsilon`, `duplicate_check`,
            `share_patient_ids`, `roster` and `identity`; and the run's `model` and `method` if they are not
            built in.
    """
    overrides, data, code = separate_objects(settings)
    if "data" not in overrides:
        raise UsageError("Say where this site's images are, with --data.")
    site_settings = validate_settings(SiteSettings, overrides)
    if FORMAT_SETTINGS & overrides.keys():
        raise UsageError(
            "Image size, channels and window are agreed for all sites. Set them at the coordinator."
        )
    if site_settings.folds or site_settings.fold:
        raise UsageError("Folds are for simulations. A site holds out --test-fraction of its patients.")
    invited = Invitation.read(Path(invitation))
    site_settings = site_settings.model_copy(
        update={"identity": site_settings.identity or str(Path(invitation).with_suffix(".identity"))}
    )
    run = Run(site_settings.out or f"runs/site-{invited.name}")
    if not any(exists(run.path / name) for name in ("sent.jsonl", "state")):
        run.validate_unused()

    from fedtemper.data.loading import load_dataset
    from fedtemper.deploy.flower.site_transport import FlowerSiteTransport
    from fedtemper.deploy.site import join as site
    from fedtemper.deploy.site.handler import SiteHandler

    display = create_progress(progress)
    handler = SiteHandler(invited.name, site_settings, data, code.with_named_code(overrides), run, display)
    dataset = load_dataset(site_settings, data, display)
    display.print_note(
        f"{len(dataset.train):,} training and {len(dataset.test):,} test images "
        f"of {len(dataset.classes)} classes."
    )
    for note in dataset.private_notes + dataset.notes:
        display.print_note(note)
    with flower.configure_flower():
        if check:
            run.path.mkdir(parents=True, exist_ok=True)
            site.check(FlowerSiteTransport(invited), handler, display)
            return None
        with run.lock():
            try:
                site.join(FlowerSiteTransport(invited), invited, handler, display)
            finally:
                handler.stop_idle_work()
    if run.is_finished:
        write_report(run)
    return run
