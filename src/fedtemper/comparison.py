"""Runs a study's grid on all cores, and tabulates it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed

from fedtemper.config.arguments import UserCode
from fedtemper.config.resolve import merge_settings, to_toml
from fedtemper.config.settings import DataSettings, Settings
from fedtemper.config.study import Study
from fedtemper.config.types import split_comma_list
from fedtemper.data.dataset import Dataset
from fedtemper.data.partition import partition_dataset
from fedtemper.errors import DivergedError, FedtemperError
from fedtemper.hardware import count_available_cores, resolve_device
from fedtemper.models.build import compute_weights_digest
from fedtemper.progress import Progress
from fedtemper.report.page import write_page
from fedtemper.report.ranking import rank_groups
from fedtemper.report.tables import as_csv, as_markdown, build_summary_table, summarize_groups
from fedtemper.runs.directory import Run, resolve_with_init
from fedtemper.storage import compute_digest, exists, write_text
from fedtemper.workflows.auto_settings import choose_model, resolve_partition_config
from fedtemper.workflows.networks import create_network
from fedtemper.workflows.setup import load_training_data


def run_study(
    study: Study,
    out: Path,
    data: Any,
    code: UserCode,
    progress: Progress,
    train: Callable[..., Run],
    resume: Callable[..., Run],
) -> dict[str, Any]:
    """Train the unfinished runs of `study` in parallel, and write its tables and report to `out`."""
    jobs = _list_jobs(study, out, data, code.model, progress)
    pending_jobs = [(run, overrides) for _, run, overrides in jobs if not _is_complete(run)]
    passed = {"data": data, "model": code.model, "method": code.method}
    objects = {name: value for name, value in passed.items() if value is not None}

    def get_custom_functions(overrides: dict[str, Any]) -> dict[str, Any]:
        """Return the function objects that the names in `overrides` refer to."""
        named = {
            category: code.functions.get(overrides[category], overrides[category])
            for category in ("combine", "poison")
            if category in overrides
        }
        attacks = [code.functions.get(name, name) for name in split_comma_list(overrides.get("attacks", ()))]
        return named | ({"attacks": attacks} if attacks else {})

    def run_job(run: Run, overrides: dict[str, Any]) -> str:
        try:
            if run.is_started:
                resume(
                    run,
                    progress=False,
                    **{"model": overrides["model"], "method": overrides.get("method")}
                    | get_custom_functions(overrides)
                    | objects,
                )
            else:
                train(**overrides | get_custom_functions(overrides) | objects, out=run, progress=False)
        except DivergedError:
            return f"{run.path.name} diverged"
        return f"{run.path.name} finished"

    # Whole runs side by side leave no core idle while a server steps or a report is drawn.
    on_cpu = all(
        resolve_device(overrides.get("device", "auto")).type == "cpu" for _, overrides in pending_jobs
    )
    is_importable = not any(re.search("__main__:|<locals>", str(overrides)) for _, overrides in pending_jobs)
    processes = max(1, min(count_available_cores(), len(pending_jobs))) if on_cpu and is_importable else 1
    progress.print_note(
        f"{len(jobs)} runs in {out}, {len(jobs) - len(pending_jobs)} of them finished. "
        "Stop at any time, and go on with the same --out."
    )
    with progress.track_task("runs", len(jobs), len(jobs) - len(pending_jobs)) as advance:
        parallel = Parallel(processes, return_as="generator_unordered", batch_size=1)
        for status in parallel(delayed(run_job)(*job) for job in pending_jobs):
            advance(1, status)

    groups: dict[str, list[Run]] = {}
    for label, run, _ in jobs:
        groups.setdefault(label, []).append(run)
    if not any(run.is_finished for _, run, _ in jobs):
        raise FedtemperError("Every run diverged. Lower --learning-rate or --server-rate.")
    rows = summarize_groups(groups)
    write_text(out / "results.csv", as_csv(rows))
    write_text(out / "results.md", as_markdown(build_summary_table(rows)))
    write_page(groups, out / "report.html")
    summary, differences = rank_groups(groups)
    return {"out": out, "rows": rows, "verdict": summary, "differences": differences}


def _is_complete(run: Run) -> bool:
    return run.is_finished and (run.settings.report is False or exists(run.report_file))


def _list_jobs(
    study: Study, out: Path, data: Any, model: Any, progress: Progress
) -> list[tuple[str, Run, dict[str, Any]]]:
    """Return the label, directory and settings of each run.

    The directory name contains a digest of the settings, data and model, so a changed study reuses no stale
    run.
    """
    datasets: dict[str, Dataset] = {}

    def get_dataset(settings: Settings) -> Dataset:
        key = settings.model_dump_json(include={*DataSettings.model_fields, "init"})
        if key not in datasets:
            datasets[key] = load_training_data(settings, data, progress)[0]
        return datasets[key]

    jobs = []
    for label, runs in study.rows.items():
        for overrides in map(merge_settings, runs):
            settings = resolve_with_init(overrides)
            dataset = get_dataset(settings)
            variants: list[tuple[str, dict[str, Any]]] = [(label, {})]
            client_partition = partition_dataset(dataset, resolve_partition_config(settings))
            clients = client_partition.names
            if "alone" in study.references:
                variants += [(f"{label}, each site alone", {"only_client": n}) for n in range(len(clients))]
            if "pooled" in study.references:
                variants.append((f"{label}, all data pooled", {"pool_clients": True}))
            # Chosen once, or a site alone would get a smaller model than the federation.
            model_name = choose_model(settings, dataset.format, sum(map(len, client_partition.train)))
            network = create_network(
                settings, model_name if model is None else model, dataset.format, len(dataset.classes)
            )[0]
            identity = (to_toml(settings), dataset.compute_fingerprint(), compute_weights_digest(network))
            for name, extra in variants:
                readable = re.sub(
                    r"[^\w.=]+",
                    "-",
                    f"{name} {clients[extra['only_client']]}" if "only_client" in extra else name,
                )[:80]
                directory = out / f"{readable}-seed{settings.seed}-{compute_digest(identity, extra)[:6]}"
                jobs.append((name, Run(directory), overrides | extra | {"model": model_name}))
    return jobs
