"""Results as a person reads them in a terminal."""

import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from fedtemper.config.types import SITES
from fedtemper.errors import format_list
from fedtemper.privacy.statement import format_guarantee
from fedtemper.report.summary import format_poisoning, format_summary
from fedtemper.report.tables import (
    build_accuracy_table,
    build_difference_table,
    build_probability_table,
    build_summary_table,
    format_interval,
)
from fedtemper.runs.directory import Run
from fedtemper.terminal_text import escape_controls


def print_text(*parts: object, **options: Any) -> None:
    """Call `print` with the control characters in `parts` escaped, since they may hold users' names."""
    print(*(escape_controls(str(part)) for part in parts), **options)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` in aligned columns, without wrapping or truncation."""
    rows = [[escape_controls(re.sub(r"[\t\n]", " ", cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        aligned_cells = (cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True))
        print_text(" ", first + " " * (widths[0] - cell_len(first)), *aligned_cells, sep="  ")
    print_text()


def print_evaluation(metrics: Mapping[str, Any]) -> None:
    """Print the summary, tables and warnings of the evaluation result `metrics`."""
    print_text(format_summary(metrics), end="\n\n")
    _print_table(build_accuracy_table(metrics))
    if rows := build_probability_table(metrics):
        _print_table(rows)
    for key, warning in metrics["warnings"].items():
        if key != "collapsed":  # already in the summary
            print_text("Warning:", warning, end="\n\n")


def print_run(run: Run) -> None:
    result = run.result
    print_evaluation(result)
    if poisoning := format_poisoning(result):
        print_text(poisoning, end="\n\n")
    if run.info.get("privacy"):
        print_text(format_guarantee(run.info["privacy"]), end="\n\n")
    speed = result["train_images"] / result["train_seconds"]
    if result.get("is_undefended"):
        print_text(
            f"Fitted the head in {result['train_seconds']:.0f} s. For a robust model, use --finetune lora "
            "instead."
        )
    else:
        print_text(
            f"Trained {result['rounds']} rounds in {result['train_seconds']:.0f} s ({speed:,.0f} images/s)."
        )
    other_data = "--data PATH " if run.settings.data == SITES or "folds" in result else ""
    if run.settings.report is not False:
        print_text(f"Report: {run.report_file}")
    if result["collapsed"]:
        print_text("Next:   train again into a new --out, with more --rounds or a smaller --epsilon")
        return
    print_text(f"Next:   {run.format_command('evaluate')} {other_data}--attacks autoattack")
    print_text(f"        {run.format_command('predict')} IMAGES...")
    print_text(f"        {run.format_command('export')} --format onnx")


def print_certificate(result: Mapping[str, Any]) -> None:
    print_text(
        f"The model's majority vote under noise of deviation {result['sigma']:g}, on "
        f"{result['samples']:,} test images. It abstains on {result['abstained']:.1%}. Each image's "
        f"certificate is wrong with a chance of at most {result['alpha']:g}, and took "
        f"{result['draws']:,.0f} draws on average.\n"
    )
    rows = [
        [f"{row['radius']:g}", f"{row['value']:.1%}", format_interval(row["interval"])]
        for row in result["certified"]
    ]
    _print_table([["L2 radius", "Certified accuracy", "95% interval"], *rows])


def print_forecast(forecast: Mapping[str, Any]) -> None:
    print_text(
        f"DP epsilon {forecast['epsilon']:.3g} at delta {forecast['delta']:.2g}: each of "
        f"{forecast['rounds']} rounds samples {forecast['sampling_rate']:.1%} of the images, and adds "
        f"noise of {forecast['noise_multiplier']:.3g} times the most that one image can add."
    )
    print_text(forecast["cost"])


def print_status(status: Mapping[str, Any]) -> None:
    print_text(status["state"].capitalize() + (f": {status['run']}" if status["run"] else ""))
    if status["rounds"]:
        left = (
            f", about {timedelta(seconds=round(status['seconds_left']))} left"
            if status["seconds_left"]
            else ""
        )
        print_text(f"{status['round']} of {status['rounds']} rounds finished{left}.")
    if status["awaiting"]:
        print_text(f"{status['step']}: waiting for {format_list(status['awaiting'], max_count=30)}.")
    columns = {"in_run": "In the run", "connected": "Connected", "awaited": "Awaited"}
    rows = [[site["name"], *("yes" if site[key] else "no" for key in columns)] for site in status["sites"]]
    print_text()
    _print_table([["Site", *columns.values()], *rows])


def print_study(
    out: Path, rows: list[dict[str, Any]], verdict: str, differences: list[dict[str, Any]]
) -> None:
    print_text("Accuracy in percent on the test set: mean ± standard deviation over the runs.\n")
    _print_table(build_summary_table(rows))
    if differences:
        _print_table(build_difference_table(differences))
    print_text(verdict)
    print_text(f"In {out}: report.html, results.csv, results.md")


def print_data(summary: dict[str, Any]) -> None:
    print_text(
        f"{summary['images']:,} images, read as {summary['format']}; "
        f"mean pixel {summary['pixel_mean']:.3f}.\n"
    )
    columns = {**summary["splits"], "all": summary["classes"]}
    rows = [[name, *(f"{counts[name]:,}" for counts in columns.values())] for name in summary["classes"]]
    _print_table([["class", *columns], *rows])
    if summary["sites"]:
        print_text(
            "Sites:",
            format_list([f"{name} ({count:,})" for name, count in summary["sites"].items()], max_count=30),
        )
    if summary["patients"]:
        print_text(f"Patients: {summary['patients']:,}")
    for note in summary["notes"]:
        print_text(note)
