"""The report: one HTML file that needs nothing else."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from PIL import Image

from fedtemper.config.types import SITES
from fedtemper.errors import UsageError
from fedtemper.report import plots, tables
from fedtemper.report.evaluation_section import build_evaluation_section, format_privacy
from fedtemper.report.ranking import rank_groups
from fedtemper.report.summary import format_poisoning, format_summary
from fedtemper.runs.directory import Run
from fedtemper.runs.migrations import get_shareable_notes
from fedtemper.storage import exists, read_arrays, read_json, write_text

_MAX_DETAILED = 6
_STRONGEST = {"apgd", "autoattack"}
_MIN_HEADLINE_SAMPLES = 200
_SIGNATURE = '<meta name="generator" content="fedtemper">'


def write_page(groups: dict[str, list[Run]], path: Path, *, is_run_report: bool = False) -> None:
    """Write the report on `groups` to `path`.

    With `is_run_report`, an existing file is replaced even if it is corrupt.
    """
    if not is_run_report and exists(path) and _SIGNATURE.encode() not in path.read_bytes()[:500]:
        raise UsageError(f"{path} exists and is not a fedtemper report. Choose another --out.")
    finished = {label: done for label, runs in groups.items() if (done := [r for r in runs if r.is_finished])}
    rows = tables.summarize_groups(groups)
    is_comparison = sum(map(len, groups.values())) > 1
    lead, differences = rank_groups(groups) if is_comparison else (None, [])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedtemper.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("page.html").render(
        signature=Markup(_SIGNATURE),
        lead=lead,
        differences=tables.build_difference_table(differences) if differences else None,
        summary=tables.build_summary_table(rows),
        unfinished=None if finished else _describe_progress(*next(iter(groups.items()))),
        curves=_draw_curves(finished or groups),
        runs=[_build_run_section(label, runs[0]) for label, runs in list(finished.items())[:_MAX_DETAILED]],
        undetailed=max(0, len(finished) - _MAX_DETAILED),
    )
    write_text(path, page)


def _describe_progress(label: str, runs: list[Run]) -> dict[str, str]:
    run = runs[0]
    return {
        "title": f"{label} on {run.info['data']}",
        "verdict": f"This run is not finished: it has done {len(run.metrics())} of {run.settings.rounds} "
        "rounds, and has no final metrics. The curves are from a quick attack, which overstates robustness.",
    }


def _draw_curves(groups: dict[str, list[Run]]) -> list[tuple[str, Markup]]:
    """Return the captions and SVG plots of the learning curves and the curve over epsilon."""
    metrics = {label: [run.metrics() for run in runs] for label, runs in groups.items()}
    first, svg_plots = next(iter(groups.values()))[0], []
    if last_evaluation := next((line for line in reversed(first.metrics()) if "natural" in line), None):
        split = first.info["monitored_split"]
        clean = f"on {last_evaluation['natural_images']:,} {split} images"
        captions = {
            "natural": f"Natural accuracy as training went, {clean}",
            "robust": f"Accuracy under PGD-7, on {last_evaluation['robust_images']} {split} images",
            "held_out_loss": f"Cross-entropy {clean}",
        }
        under_attack = {label: metrics[label] for label, runs in groups.items() if runs[0].settings.epsilon}
        for name, caption in captions.items():
            if series := under_attack if name == "robust" else metrics:
                unit = "loss" if "loss" in name else "accuracy"
                svg_plots.append((caption, plots.plot_curves(series, "round", name, unit)))
    if first.is_finished:
        over_epsilon = {
            label: [run.result["epsilon_curve"] for run in runs] for label, runs in groups.items()
        }
        attacked = first.result["epsilon_curve"][0]["samples"]
        caption = f"Final accuracy under PGD-20 as epsilon grows, on {attacked} test images"
        svg_plots.append((caption, plots.plot_curves(over_epsilon, "epsilon", "value", "accuracy")))
    return svg_plots


def _build_run_section(label: str, run: Run) -> dict[str, Any]:
    """Return the template values for the details of one finished `run`."""
    result, info, settings = run.result, run.info, run.settings
    is_deployed = settings.data == SITES
    arrays = {} if is_deployed else read_arrays(run.illustrations_file)[0]
    previews, gans = read_arrays(run.synthesis_file) if exists(run.synthesis_file) else ({}, [])
    later = [read_json(path) for path in sorted(run.evaluations.glob("*.json"))]
    comparable = [evaluation for evaluation in later if _is_comparable(evaluation, result)]
    headline = min([result, *comparable], key=lambda metrics: metrics["robust"]["worst"])
    shown = settings.model_dump(exclude_none=True, exclude={"data_dir"}) | {"data": info["data"]}
    if settings.init:
        shown["init"] = Path(settings.init).name
    return {
        "title": f"{label} on {info['data']}",
        "subtitle": f"{len(info['clients'])} clients, {settings.partition} partition, "
        f"{result['rounds']} rounds, {settings.model} ({info['parameters']:,} parameters), "
        f"seed {settings.seed}",
        "verdict": format_summary(headline),
        "warnings": list(
            {
                k: text
                for e in (result, *later)
                if not _is_different_task(e, result)
                for k, text in e["warnings"].items()
                if k != "collapsed"
            }.values()
        ),
        "is_only_a_bound": not any(_STRONGEST & e["robust"].keys() for e in (result, *comparable)),
        "notes": [note for note in get_shareable_notes(info) if note not in format_privacy(run)],
        "evaluations": [
            build_evaluation_section(item, item is result)
            | {
                "is_apart": _is_different_task(item, result),
                "is_whole": item is result or _has_new_metrics(item, result),
            }
            for item in (result, *later)
        ],
        "kept_round": _get_selected_round(run),
        "privacy": format_privacy(run) if info.get("privacy") else None,
        "poisoning": format_poisoning(result),
        "is_deployed": is_deployed,
        "is_secure": result.get("privacy", {}).get("secure_sum", False),
        "figures": _draw_confusion(result, info["classes"])
        + ([] if is_deployed else _draw_plots(result, info, arrays)),
        "per_class": tables.build_breakdown_table(result["per_class"], "Class"),
        "per_client": tables.build_breakdown_table(result["per_client"], "Client")
        if result["per_client"]
        else None,
        "by_site": settings.partition == "by-site",
        "examples": _encode_examples(arrays, info["classes"]),
        "gans": [
            gan | {"images": [_encode_png(image) for image in previews.get(gan["name"], [])]} for gan in gans
        ],
        "settings": shown,
        "versions": result["versions"],
    }


def _is_different_task(later: dict[str, Any], first: dict[str, Any]) -> bool:
    """Return whether `later` used other images, another image format or another operating
    point than `first`.
    """
    return bool(later.keys() & {"read_as", "data"}) or later.get("operating_point") != first.get(
        "operating_point"
    )


def _has_new_metrics(later: dict[str, Any], first: dict[str, Any]) -> bool:
    """Return whether the evaluation result `later` differs from `first` in task, subgroups or detection."""
    has_new_columns = later.get("subgroups", {}).keys() - first.get("subgroups", {}).keys()
    return (
        _is_different_task(later, first)
        or bool(has_new_columns)
        or later.get("detection") != first.get("detection")
    )


def _get_selected_round(run: Run) -> int | None:
    """Return the round that validation selected, or None."""
    return read_json(run.calibration_file)["round"] if exists(run.calibration_file) else None


def _is_comparable(later: dict[str, Any], first: dict[str, Any]) -> bool:
    """Return whether `later` evaluated the same task as `first`, and attacked enough images to replace it."""
    tasks = [
        (item["epsilon"], item.get("norm", "linf"), item["samples"]["natural"]) for item in (later, first)
    ]
    # An image format that was not recorded shows only in the natural accuracy.
    is_same_reading = (
        not _is_different_task(later, first) and abs(later["natural"] - first["natural"]) < 0.005
    )
    needed = first["samples"]["robust"]
    if _STRONGEST & later["robust"].keys():
        needed = min(needed, _MIN_HEADLINE_SAMPLES)
    return tasks[0] == tasks[1] and is_same_reading and later["samples"]["robust"] >= needed


def _draw_confusion(result: dict[str, Any], classes: list[str]) -> list[tuple[str, Markup]]:
    if "confusion" not in result:
        return []
    svg_plots = plots.plot_count_matrix(result["confusion"], classes, classes, ("true", "predicted"))
    return [("Confusion on clean test images", svg_plots)]


def _draw_plots(
    result: dict[str, Any], info: dict[str, Any], arrays: dict[str, np.ndarray]
) -> list[tuple[str, Markup]]:
    classes, counts = info["classes"], info["class_counts"]
    natural, robust = (
        [row[key] for row in result["per_class"]] for key in ("sensitivity", "robust_sensitivity")
    )
    svg_plots = [
        (
            "Training images of each class at each client",
            plots.plot_count_matrix(counts, list(info["clients"]), classes, ("", "class")),
        ),
        (
            "Accuracy of each class, from the most common to the rarest",
            plots.plot_accuracy_by_class(classes, np.sum(counts, 0), natural, robust),
        ),
    ]
    if "map" in arrays:
        caption = f"t-SNE of the features of {len(arrays['map'])} test images"
        svg_plots.append((caption, plots.plot_feature_map(arrays["map"], arrays["map_labels"], classes)))
    if local := result["local_model"]:
        caption = f"The local model of {local['client']}, one round after the final global one (PGD-20)"
        sizes = counts[list(info["clients"]).index(local["client"])]
        svg_plots.append(
            (caption, plots.plot_accuracy_by_class(classes, sizes, local["natural"], local["robust"]))
        )
    return svg_plots


def _encode_examples(arrays: dict[str, np.ndarray], classes: list[str]) -> list[dict[str, Any]]:
    if "clean" not in arrays:
        return []
    return [
        {
            name: _encode_png(arrays[name][index])
            for name in ("clean", "attacked", "saliency")
            if name in arrays
        }
        | {"answers": [classes[label] for label in predictions]}
        for index, predictions in enumerate(arrays["answers"].T)
    ]


def _encode_png(image: np.ndarray) -> str:
    levels, content = (image * 255).round().astype(np.uint8), io.BytesIO()
    Image.fromarray(levels.transpose(1, 2, 0) if len(levels) == 3 else levels[0]).save(content, "PNG")
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
