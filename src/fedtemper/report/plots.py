"""The report's plots, as inline SVG."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Concatenate

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

Series = dict[str, list[list[dict[str, Any]]]]  # for each label, each run's points

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedtemper",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}
_MAX_NAMES = 25


def _render_as_svg[**P](draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, Markup]:
    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> Markup:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the browser, not matplotlib, sets the text
            figure, text = Figure((4.8, 3.3), layout="constrained"), io.StringIO()
            draw(figure.subplots(), *args, **kwargs)
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return Markup("<svg" + text.getvalue().partition("<svg")[2])

    return render


def _truncate_names(names: Sequence[str], max_length: int = 18) -> list[str]:
    return [name if len(name) <= max_length else name[: max_length - 1] + "…" for name in names]


def _format_accuracy_axis(axes: Axes, label: str = "accuracy") -> None:
    axes.set(ylim=(0, 1.02), ylabel=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.grid(axis="y", alpha=0.25)


def _set_name_ticks(axis: Any, names: Sequence[str], across: bool = False) -> None:
    if len(names) <= _MAX_NAMES:
        slanted = across and sum(map(len, names)) > 30
        style = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
        axis.set_ticks(range(len(names)), _truncate_names(names), **style)


@_render_as_svg
def plot_curves(axes: Axes, series: Series, x: str, y: str, label: str) -> None:
    """Plot the mean of each group in `series`, with a band from its lowest run to its highest."""
    lines = []
    for runs in series.values():
        values: dict[float, list[float]] = {}
        for point in (point for points in runs for point in points if y in point):
            values.setdefault(point[x], []).append(point[y])
        steps = sorted(values)
        lines += axes.plot(
            steps, [np.mean(values[s]) for s in steps], marker="." if len(steps) < 30 else None
        )
        low, high = ([bound(values[s]) for s in steps] for bound in (min, max))
        axes.fill_between(steps, low, high, alpha=0.15, color=lines[-1].get_color(), linewidth=0)
    axes.set(xlabel=x, ylabel=label)
    if x == "round":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if "loss" not in y:
        _format_accuracy_axis(axes, label)
    if len(series) > 1:
        axes.legend(lines, _truncate_names(list(series), 45))


@_render_as_svg
def plot_count_matrix(
    axes: Axes,
    counts: Sequence[Sequence[int]],
    rows: Sequence[str],
    columns: Sequence[str],
    labels: tuple[str, str],
) -> None:
    table = np.array(counts)
    image = axes.imshow(table, cmap="Blues", aspect="auto", vmin=0, interpolation="none")
    _set_name_ticks(axes.yaxis, rows)
    _set_name_ticks(axes.xaxis, columns, across=True)
    axes.set(ylabel=labels[0], xlabel=labels[1])
    if max(table.shape) > 12:
        axes.figure.colorbar(image, label="images")
        return
    for row, column in np.argwhere(table).tolist():
        color = "white" if table[row, column] > table.max() / 2 else "black"
        axes.text(
            column, row, table[row, column], ha="center", va="center", color=color, size=7, in_layout=False
        )


@_render_as_svg
def plot_accuracy_by_class(
    axes: Axes, classes: Sequence[str], sizes: Sequence[int], natural: Sequence[Any], robust: Sequence[Any]
) -> None:
    order = np.argsort(-np.array(sizes), kind="stable")
    behind = axes.twinx()
    behind.bar(range(len(order)), np.array(sizes)[order], color="0.88")
    behind.set_ylabel("training images (bars)")
    axes.set_zorder(1)
    axes.patch.set_visible(False)
    for estimates, name, marker in ((natural, "natural", "o"), (robust, "attacked", "s")):
        values = np.array([estimate["value"] for estimate in estimates], float)
        axes.plot(values[order], marker, markersize=4, label=name, clip_on=False)
    _format_accuracy_axis(axes)
    _set_name_ticks(axes.xaxis, [classes[n] for n in order], across=True)
    axes.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))


@_render_as_svg
def plot_feature_map(axes: Axes, points: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> None:
    colors = matplotlib.colormaps["tab10" if len(classes) <= 10 else "tab20"]
    present = np.unique(labels)
    dots = [
        axes.scatter(
            points[labels == n, 0],
            points[labels == n, 1],
            s=9,
            color=colors(int(n) % colors.N),
            linewidths=0,
        )
        for n in present
    ]
    axes.set_axis_off()
    if len(classes) <= 20:
        axes.legend(
            dots,
            _truncate_names([classes[n] for n in present]),
            loc="center left",
            bbox_to_anchor=(1, 0.5),
            labelspacing=0.2,
        )


def _format_unit_axes(axes: Axes, across: str, up: str) -> None:
    _format_accuracy_axis(axes, up)
    axes.set(xlim=(-0.02, 1.02), xlabel=across)
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))


@_render_as_svg
def plot_roc_curves(
    axes: Axes, points: dict[str, Any], operating_points: dict[str, tuple[float, float]]
) -> None:
    """Plot ROC curves. `operating_points` has each class's false and true positive rate."""
    axes.plot([0, 1], [0, 1], color="0.8", linewidth=1)
    _plot_curves_with_dots(axes, {name: np.array(item) for name, item in points.items()}, operating_points)
    _format_unit_axes(axes, "false positive rate", "sensitivity")


@_render_as_svg
def plot_precision_recall(
    axes: Axes,
    points: dict[str, Any],
    operating_points: dict[str, tuple[float, float]],
    prevalence: dict[str, float],
) -> None:
    def to_precision_recall(name: str, rates: Any) -> np.ndarray:
        false, true = np.reshape(rates, (-1, 2)).T
        flagged = true * prevalence[name] + false * (1 - prevalence[name])
        return np.stack([true, true * prevalence[name] / np.where(flagged, flagged, np.nan)], 1)

    curves, dots = (
        {name: to_precision_recall(name, rates) for name, rates in item.items()}
        for item in (points, operating_points)
    )
    _plot_curves_with_dots(axes, curves, {name: dot[0] for name, dot in dots.items()})
    _format_unit_axes(axes, "sensitivity (recall)", "PPV (precision)")


def _plot_curves_with_dots(axes: Axes, curves: dict[str, np.ndarray], dots: dict[str, Any]) -> None:
    lines = []
    for name, curve in curves.items():
        lines += axes.plot(*curve.T, linewidth=1.3)
        axes.plot(*dots[name], "o", color=lines[-1].get_color(), clip_on=False)
    if len(curves) > 1:
        axes.legend(lines, _truncate_names(list(curves)), ncols=1 + len(curves) // 6, labelspacing=0.2)


@_render_as_svg
def plot_reliability(axes: Axes, bands: Sequence[dict[str, float]]) -> None:
    stated, observed, images = (
        np.array([band[key] for band in bands]) for key in ("probability", "observed", "images")
    )
    axes.plot([0, 1], [0, 1], color="0.8", linewidth=1)
    axes.plot(stated, observed, linewidth=0.8)
    axes.scatter(stated, observed, s=8 + 300 * images / images.sum(), clip_on=False)
    _format_unit_axes(axes, "stated probability", "how often it came true")
