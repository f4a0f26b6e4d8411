"""Paired comparisons of settings on the same test images."""

import math
from typing import Any

import numpy as np

from fedtemper.report.grouping import get_data_identity
from fedtemper.runs.directory import Run
from fedtemper.storage import exists, read_arrays

_METRIC_PHRASES = {"natural": "On clean images", "worst": "Under attack, in the worst case"}


def rank_groups(groups: dict[str, list[Run]]) -> tuple[str, list[dict[str, Any]]]:
    """Return a summary and, for each metric, the paired difference between the best group and every other."""
    finished = [run for runs in groups.values() for run in runs if run.is_finished]
    if len(set(map(get_data_identity, finished))) > 1:
        return "These runs were not all scored on the same images, so they are not ranked.", []
    if not all(exists(run.outcomes_file) for run in finished):
        return "Some of these runs have no record of single images, so they are not ranked.", []
    valid_groups = {
        label: runs
        for label, runs in groups.items()
        if all(r.is_finished and not r.result["collapsed"] for r in runs)
    }
    if len(valid_groups) < 2:
        return "Fewer than two settings neither collapsed nor diverged, so there is nothing to rank.", []
    threats = {(run.result["norm"], run.result["epsilon"]) for runs in valid_groups.values() for run in runs}
    is_one_threat = len(threats) == 1 and threats.pop()[1] > 0
    sentences, differences = [], []
    for metric in ("natural", "worst") if is_one_threat else ("natural",):
        outcomes = {label: _load_outcomes_by_seed(runs, metric) for label, runs in valid_groups.items()}
        means = {label: float(np.nanmean(list(by_seed.values()))) for label, by_seed in outcomes.items()}
        best, patients = (
            max(means, key=means.__getitem__),
            read_arrays(finished[0].outcomes_file)[0]["patient"],
        )
        rows = [
            {
                "figure": metric,
                "label": best,
                "against": label,
                **compute_paired_difference(outcomes[best], other, patients),
            }
            for label, other in outcomes.items()
            if label != best
        ]
        if level := [row["against"] for row in rows if row["interval"][0] <= 0]:
            finding = f"{best} ({means[best]:.1%}) cannot be told apart from {', '.join(level)}"
        else:
            finding = f"the most accurate is {best} ({means[best]:.1%})"
        sentences.append(f"{_METRIC_PHRASES[metric]}, {finding}.")
        differences += rows
    return " ".join(sentences), differences


def compute_paired_difference(
    first: dict[int, np.ndarray], second: dict[int, np.ndarray], patients: np.ndarray
) -> dict[str, Any]:
    """Return the mean difference, with a 95% interval over patients and, if there are several, over seeds.

    `first` and `second` have each seed's outcome on each image, which is NaN where it was not attacked.
    """
    from scipy.stats import t

    seeds = sorted(first.keys() & second.keys())
    pairs = [(first[seed], second[seed]) for seed in seeds] or zip(
        first.values(), second.values(), strict=False
    )
    differences = np.ma.masked_invalid([left - right for left, right in pairs])
    by_image, by_seed = differences.mean(0), differences.mean(1).compressed()
    patient = np.unique(patients[~np.ma.getmaskarray(by_image)], return_inverse=True)[1]
    if patient.max(initial=0) == 0:
        return {"difference": 0.0, "interval": [-1.0, 1.0]}
    values, count = by_image.compressed(), patient.max() + 1
    mean = float(values.mean())
    # One more disagreement each way, or a handful in one direction would pass for certain.
    squares = (np.bincount(patient, values - mean) ** 2).sum() * count / (count - 1) + 2 * (
        len(values) / count
    ) ** 2
    radius = t.ppf(0.975, count - 1) * math.sqrt(squares) / len(values)
    if len(by_seed) > 1:
        radius = math.hypot(
            radius, t.ppf(0.975, len(by_seed) - 1) * by_seed.std(ddof=1) / math.sqrt(len(by_seed))
        )
    return {"difference": mean, "interval": [max(-1.0, float(mean - radius)), min(1.0, float(mean + radius))]}


def _load_outcomes_by_seed(runs: list[Run], metric: str) -> dict[int, np.ndarray]:
    """Return the per-image outcomes of `runs` for each seed, averaged over the runs that share it."""
    outcomes: dict[int, list[np.ndarray]] = {}
    for run in runs:
        outcomes.setdefault(run.settings.seed, []).append(read_arrays(run.outcomes_file)[0][metric])
    return {seed: np.mean(item, 0) for seed, item in outcomes.items()}
