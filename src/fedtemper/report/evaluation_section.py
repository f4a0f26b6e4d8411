"""The part of the report that a clinical reviewer reads: curves, predictive values and subgroups."""

from typing import Any

from markupsafe import Markup

from fedtemper.privacy.statement import build_privacy_record, format_coverage, format_guarantee
from fedtemper.report import plots, tables
from fedtemper.report.summary import format_summary, format_threat
from fedtemper.runs.directory import Run


def build_evaluation_section(result: dict[str, Any], is_first: bool) -> dict[str, Any]:
    """Return the template values for one evaluation's `result`."""
    title = f"{'Results' if is_first else 'A later evaluation'} at {format_threat(result)}"
    if "data" in result:
        title += f", on {result['data']}"
    if "read_as" in result:
        title += f", with the images read as {result['read_as']}"
    detection = tables.get_detection(result)
    return {
        "title": title,
        "verdict": format_summary(result),
        "warnings": [text for key, text in result["warnings"].items() if key != "collapsed"],
        "accuracies": tables.build_accuracy_table(result),
        "operating_point": format_operating_point(result.get("operating_point")),
        "probabilities": tables.build_probability_table(result),
        "prevalences": tables.build_prevalence_table(detection) if detection else None,
        "subgroups": [
            tables.build_breakdown_table(rows, name) for name, rows in result.get("subgroups", {}).items()
        ],
        "plots": _draw_plots(result),
    }


def format_operating_point(point: str | None) -> str:
    if point is None:
        return "The probabilities are not calibrated, and the answer is the most likely class."
    key, _, level = point.partition("=")
    aims = {
        "accuracy": "the highest accuracy",
        "balanced": "the highest accuracy if every class counts equally",
    }
    aim = aims.get(key) or f"a {key} of {100 * float(level):g}%"
    return f"The probabilities were calibrated on validation images, and the answers aim at {aim}."


def format_privacy(run: Run) -> str:
    if not (planned := run.info.get("privacy")):
        return "There is no differential privacy, so the weights may show who was trained on."
    return (
        f"{format_guarantee(planned)} {format_coverage(build_privacy_record(planned, run.settings))}".strip()
    )


def _draw_plots(result: dict[str, Any]) -> list[tuple[str, Markup]]:
    svg_plots, detection = [], tables.get_detection(result)
    points = {
        name: item
        for name, item in result.get("roc", {}).items()
        if not detection or name == detection["positive"]
    }
    if points:
        rows = {row["name"]: row for row in result["per_class"] if row["name"] in points}
        operating_points = {
            name: (1 - row["specificity"]["value"], row["sensitivity"]["value"]) for name, row in rows.items()
        }
        fractions = {
            name: row["sensitivity"]["samples"] / result["samples"]["natural"] for name, row in rows.items()
        }
        at = f" at {detection['prevalence']:.1%} prevalence" if detection else ""
        prevalence = {detection["positive"]: detection["prevalence"]} if detection else fractions
        svg_plots += [
            ("ROC; the dot is the operating point", plots.plot_roc_curves(points, operating_points)),
            (f"Precision and recall{at}", plots.plot_precision_recall(points, operating_points, prevalence)),
        ]
    if "reliability" in result:
        classes = [row["name"] for row in result["per_class"]]
        of = f"class {classes[1]}" if len(classes) == 2 else "the most likely class"
        caption = f"Reliability of the probability of {of}; larger dots hold more images"
        svg_plots.append((caption, plots.plot_reliability(result["reliability"])))
    return svg_plots
