"""Results as rows of text, for the terminal, HTML, CSV and Markdown alike."""

import re
from collections.abc import Mapping, Sequence
from statistics import mean, stdev
from typing import Any

from fedtemper.csv_text import format_csv
from fedtemper.predictive_values import compute_predictive_values
from fedtemper.runs.directory import Run
from fedtemper.terminal_text import escape_controls

Table = list[list[str]]  # the first row is the header
_HEADINGS = {
    "natural": "Natural",
    "balanced": "Balanced",
    "over_rounds": "Natural over rounds",
    "apgd": "AA stand-in",
    "autoattack": "AutoAttack",
}


def format_interval(interval: Sequence[float]) -> str:
    return f"{100 * interval[0]:.1f} to {100 * interval[1]:.1f}"


def format_estimate(estimate: dict[str, Any] | None) -> str:
    if not estimate or estimate["value"] is None:
        return "-"
    return f"{estimate['value']:.1%} ({format_interval(estimate['interval'])}; n={estimate['samples']:,})"


def build_accuracy_table(metrics: Mapping[str, Any]) -> Table:
    """Return the accuracies in `metrics`.

    Attack rows are omitted at epsilon 0, and so are withheld values.
    """
    rows = [("Natural", "natural", "natural"), ("Balanced", "balanced", "natural")]
    if "natural_of_attacked" in metrics and metrics["samples"]["robust"] < metrics["samples"]["natural"]:
        rows.append(("Natural, the images attacked", "natural_of_attacked", "robust"))
    rows += [(label, name, "robust") for name, label in metrics["attack_labels"].items()]
    rows.append(("Worst case, balanced", "robust_balanced", "robust"))
    values = {**metrics, **metrics["robust"]}
    return [["", "Accuracy", "95% interval", "Images"]] + [
        [
            label
            + (
                " (collapsed, not robust)"
                if metrics["collapsed"] and statistic == "robust" and "natural" not in name
                else ""
            ),
            f"{values[name]:.1%}",
            format_interval(metrics["intervals"][name]),
            f"{metrics['samples'][statistic]:,}",
        ]
        for label, name, statistic in rows
        if (metrics["epsilon"] or statistic == "natural") and values[name] is not None
    ]


def get_detection(result: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the `detection` metrics of `result`, unless its positive class is only an assumption."""
    return None if "positive-class" in result["warnings"] else result.get("detection")


def build_probability_table(metrics: Mapping[str, Any]) -> Table:
    """Return the table of detection and calibration metrics, which is empty if the result has none."""
    rows = []
    if detection := get_detection(metrics):
        area = next(row for row in metrics["per_class"] if row["name"] == detection["positive"]).get("auroc")
        at = f"at {detection['prevalence']:.1%} prevalence"
        rows += [
            [f"Sensitivity to class {detection['positive']}", format_estimate(detection["sensitivity"])],
            ["Specificity", format_estimate(detection["specificity"])],
            [f"PPV {at}", format_estimate(detection["ppv"])],
            [f"NPV {at}", format_estimate(detection["npv"])],
            ["AUROC", format_estimate(area)],
        ]
    elif len(classes := metrics["per_class"]) == 2:
        rows += [[f"Recall of class {row['name']}", format_estimate(row["sensitivity"])] for row in classes]
        rows.append(["AUROC", format_estimate(classes[1].get("auroc"))])
    names = {
        "kappa": "Quadratic weighted kappa",
        "log_loss": "Log-loss",
        "calibration_error": "Calibration error",
    }
    rows += [[name, f"{metrics[key]:.3f}"] for key, name in names.items() if metrics.get(key) is not None]
    return [["On clean images", "Value (95% interval; images)"], *rows] if rows else []


def build_prevalence_table(detection: Mapping[str, Any]) -> Table:
    rows = [["Prevalence", "PPV", "NPV"]]
    for prevalence in sorted({0.01, 0.05, 0.2, 0.5, detection["prevalence"]}):
        values = compute_predictive_values(detection["sensitivity"], detection["specificity"], prevalence)
        rows.append([f"{prevalence:.1%}", format_estimate(values["ppv"]), format_estimate(values["npv"])])
    return rows


def build_difference_table(differences: list[dict[str, Any]]) -> Table:
    return [["Paired, in points", "Ahead of", "By", "95% interval"]] + [
        [
            f"{row['label']}, {row['figure']}",
            row["against"],
            f"{100 * row['difference']:.1f}",
            format_interval(row["interval"]),
        ]
        for row in differences
    ]


def build_breakdown_table(rows: list[dict[str, Any]], first_heading: str) -> Table:
    def get_estimates(row: dict[str, Any]) -> dict[str, Any]:
        return {
            re.sub("(?i)auroc", "AUROC", key.replace("_", " ").capitalize()): estimate
            for key, estimate in row.items()
            if key not in ("name", "recall")
        } | {f"Recall of class {name}": estimate for name, estimate in row.get("recall", {}).items()}

    headings = list(dict.fromkeys(heading for row in rows for heading in get_estimates(row)))
    return [
        [first_heading, *headings],
        *([row["name"], *map(format_estimate, map(get_estimates(row).get, headings))] for row in rows),
    ]


def summarize_groups(groups: dict[str, list[Run]]) -> list[dict[str, Any]]:
    """Return the mean and standard deviation of every accuracy over each group's finished runs."""
    rows = []
    for label, runs in groups.items():
        results = [run.result for run in runs if run.is_finished]
        values = [
            {"natural": r["natural"], "balanced": r["balanced"], **(r["robust"] if r["epsilon"] else {})}
            for r in results
        ]
        columns = (
            {
                name: [item[name] for item in values]
                for name in values[0]
                if all(item.get(name) is not None for item in values)
            }
            if values
            else {}
        )
        curves = [
            [line["natural"] for line in run.metrics() if "natural" in line]
            for run in runs
            if run.is_finished
        ]
        if curves and all(curves):
            columns["over_rounds"] = list(map(mean, curves))
        rows.append(
            {
                "label": label,
                "runs": len(results),
                "diverged": len(runs) - len(results),
                "collapsed": sum(result["collapsed"] for result in results),
                "samples": results[0]["samples"] if results else {},
                "headings": (results[0]["attack_labels"] if results else {}) | _HEADINGS,
                "mean": {name: mean(column) for name, column in columns.items()},
                "spread": {name: stdev(column) for name, column in columns.items() if len(column) > 1},
            }
        )
    return rows


def _get_columns(rows: list[dict[str, Any]]) -> dict[str, str]:
    return {name: row["headings"][name] for row in rows for name in row["mean"]}


def build_summary_table(rows: list[dict[str, Any]]) -> Table:
    """Return the `rows` of `summarize_groups` as a table of percentages."""

    def format_cell(row: dict[str, Any], name: str) -> str:
        spread = f" ± {100 * row['spread'][name]:.1f}" if name in row["spread"] else ""
        return f"{100 * row['mean'][name]:.1f}{spread}" if name in row["mean"] else "-"

    def format_label(row: dict[str, Any]) -> str:
        return row["label"] + "".join(
            f" ({row[statistic]} {statistic})" for statistic in ("collapsed", "diverged") if row[statistic]
        )

    def format_image_counts(row: dict[str, Any]) -> str:
        return " / ".join(f"{count:,}" for count in row["samples"].values())

    columns = _get_columns(rows)
    return [["", "Runs", *columns.values(), "Images / attacked"]] + [
        [
            format_label(row),
            str(row["runs"]),
            *(format_cell(row, name) for name in columns),
            format_image_counts(row),
        ]
        for row in rows
    ]


def as_markdown(table: Table) -> str:
    header, *body = (list(map(escape_markdown, row)) for row in table)
    return "".join(
        f"| {' | '.join(row)} |\n" for row in [header, ["---"] + ["--:"] * (len(header) - 1), *body]
    )


def escape_markdown(text: str) -> str:
    """Return `text` on one line, escaped so that Markdown renders no emphasis, link, HTML or formula."""
    markup = r"[|<>\\`*_~\[\]&#$@^]|:(?=\S)|(?<=www)\.|=(?==)"
    return re.sub(markup, r"\\\g<0>", escape_controls(" ".join(text.split())))


def as_csv(rows: list[dict[str, Any]]) -> str:
    counts = ("label", "runs", "collapsed", "diverged")
    metrics = [(name, statistic) for name in _get_columns(rows) for statistic in ("mean", "spread")]
    header = [*counts, *(f"{name}_{statistic}" for name, statistic in metrics)]
    return format_csv(
        [
            header,
            *(
                [*(row[key] for key in counts), *(row[statistic].get(name) for name, statistic in metrics)]
                for row in rows
            ),
        ]
    )
