"""The page that goes with an exported model (Mitchell et al., 2019)."""

from typing import Any

from fedtemper.config.types import SITES
from fedtemper.metrics.calibration_parameters import CalibrationParameters
from fedtemper.report.evaluation_section import format_operating_point, format_privacy
from fedtemper.report.summary import format_summary, format_threat
from fedtemper.report.tables import (
    as_markdown,
    build_accuracy_table,
    build_breakdown_table,
    build_probability_table,
)
from fedtemper.report.tables import escape_markdown as plain
from fedtemper.runs.directory import Run
from fedtemper.storage import read_json

_LIMITS = """\
- It is no medical device, and was tested only on the images above. Test it on your own first.
- Probabilities and predictive values hold at the prevalence that they were measured at.
- It answers any image, even a blank one. `fedtemper predict` marks those as unfamiliar; this file does not.
- Accuracy under attack is an upper bound from the attacks that were tried, and no guarantee."""


def build_model_card(run: Run, decision: CalibrationParameters | None, file_name: str) -> str:
    """Return the Markdown model card for `run`, exported as `file_name` with the calibration `decision`."""
    settings, info = run.settings, run.info
    point = decision.operating_point if decision else None
    clients = info.get("clients", {})
    data = (
        f"{sum(clients.values()):,} training images of {info.get('data', 'the sites')}"
        if clients
        else "The sites' images"
    )
    where = "real sites" if settings.data == SITES else "simulated clients"
    is_attacked = settings.epsilon and settings.attack_steps
    adversary = f"against {format_threat(settings.model_dump())}" if is_attacked else "without an adversary"
    sections = {
        "Data": plain(
            f"{data}, over {len(clients) or settings.clients} {where}. Recipe {settings.recipe}, model "
            f"{settings.model} with {info['parameters']:,} parameters, {settings.rounds} rounds, trained "
            f"{adversary}."
        ),
        "Preprocessing": _format_preprocessing(run),
        "Output and operating point": _format_output(info["classes"], decision)
        + "\n\n"
        + format_operating_point(point),
        **({"Doubt": plain(decision.doubt)} if decision and decision.doubt else {}),
        "Figures": _format_results(run, point),
        "Privacy": _format_privacy(run),
        "Limits": _LIMITS,
    }
    parts = [
        f"# Model card: {plain(file_name)}",
        *(f"## {name}\n\n{text}" for name, text in sections.items()),
    ]
    return "\n\n".join(parts) + "\n"


def _format_preprocessing(run: Run) -> str:
    channels, height, width = run.format.shape
    scaling = "8-bit values are divided by 255."
    if window := run.format.window:
        scaling = f"Intensities from {window[0]:g} to {window[1]:g} become 0 to 1, and others are clipped."
    return (
        f"`images` is float32, N x {channels} x {height} x {width}, from 0 to 1. Images are resized to that "
        f"with antialiasing. {scaling} DICOM's rescale is applied first, and MONOCHROME1 is inverted."
    )


def _format_output(classes: list[str], decision: CalibrationParameters | None) -> str:
    offsets = decision.offset if decision else [0] * len(classes)
    rows = [
        [name, str(index), f"{offset:.6g}"]
        for index, (name, offset) in enumerate(zip(classes, offsets, strict=True))
    ]
    return (
        "The argmax of `logits` is the answer. The probabilities are the softmax of `logits` minus the "
        "offsets.\n\n" + as_markdown([["Class", "Index", "Offset"], *rows]).rstrip()
    )


def _format_results(run: Run, point: str | None) -> str:
    results = [run.result] if run.is_finished else []
    results += map(read_json, sorted(run.evaluations.glob("*.json")))
    fitting = [item for item in results if item.get("operating_point") == point and "read_as" not in item]
    if not fitting:
        data = " --data OTHER" if run.settings.folds or run.settings.data == SITES else ""
        return f"None yet. Run `fedtemper evaluate RUN{data} --operating-point {point}`, and export again."
    return "\n\n".join(map(_format_result, fitting))


def _format_result(result: dict[str, Any]) -> str:
    subgroups = [build_breakdown_table(rows, name) for name, rows in result.get("subgroups", {}).items()]
    tables = filter(None, [build_accuracy_table(result), build_probability_table(result), *subgroups])
    return "\n\n".join(
        [
            "### " + plain(f"On {result.get('data', 'the held-out images')}, at {format_threat(result)}"),
            plain(format_summary(result)),
            *(f"**Warning:** {plain(text)}" for text in result["warnings"].values()),
            *(as_markdown(table).rstrip() for table in tables),
        ]
    )


def _format_privacy(run: Run) -> str:
    settings = run.settings
    if settings.data != SITES:
        training = "It was trained in a simulation, with all images on one machine."
    elif settings.secure_sum:
        training = "The images stayed at their sites, and the coordinator saw only sums over sites."
    else:
        training = "The images stayed at their sites, but the coordinator saw each site's updates."
    return f"{training} {format_privacy(run)}"
