"""Which runs are repeats of one another, and what to call each group."""

from pathlib import Path
from typing import Any

from fedtemper.runs.directory import Run

_INCIDENTAL = {
    "seed",
    "partition_seed",
    "workers",
    "threads",
    "eval_every",
    "report",
    "show_images",
    "tracker",
    "data_dir",
}


def get_data_identity(run: Run) -> str:
    """Return a key that is equal for runs with the same images, labels and test split."""
    info = run.info
    return info.get("task_fingerprint") or info.get("fingerprint") or info["run_key"]


def group_runs(runs: list[Run]) -> dict[str, list[Run]]:
    """Group the `runs` that differ only in their seed.

    A group's label has its recipe and its distinguishing settings.
    """
    data_names = _make_names_unique([(run.info["data"], get_data_identity(run)) for run in runs])
    starts = [run.settings.init for run in runs]
    init_names = _make_names_unique([(Path(start).name if start else "none", start) for start in starts])
    settings = [
        run.settings.model_dump(exclude=_INCIDENTAL) | {"data": data, "init": init}
        for run, data, init in zip(runs, data_names, init_names, strict=True)
    ]
    groups: dict[str, list[Run]] = {}
    for run, run_settings in zip(runs, settings, strict=True):
        siblings = [other for other in settings if other["recipe"] == run_settings["recipe"]]
        # Between recipes most settings differ, so only those that change the task are named.
        apart = [
            f"{name}={value}"
            for name, value in run_settings.items()
            if any(
                other[name] != value
                for other in (settings if name in ("data", "norm", "epsilon") else siblings)
            )
        ]
        groups.setdefault(" ".join([run_settings["recipe"], *apart]), []).append(run)
    return groups


def _make_names_unique(pairs: list[tuple[str, Any]]) -> list[str]:
    """Return the name of each (name, identity) pair, numbered if different identities share it."""
    names = []
    for name, identity in pairs:
        namesakes = list(dict.fromkeys(other for called, other in pairs if called == name))
        names.append(f"{name} ({namesakes.index(identity) + 1})" if len(namesakes) > 1 else name)
    return names
