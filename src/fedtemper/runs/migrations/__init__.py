"""What older run directories imply but do not say. They are never rewritten.

Format 1 had no views or reflected shifts. Format 2 had no stored split (see legacy_split.py), no
intensity scale, checksums, secure sum or calibration, and read files with the first decoder.
Format 3 had other reading rules (see reading.py), and stored a guessed positive class like a requested one.
"""

from pathlib import Path
from typing import Any

from fedtemper.config.image_format import ImageFormat, IntensityScale
from fedtemper.config.settings import Settings
from fedtemper.data.names import split_words
from fedtemper.storage import exists, read_json

FORMAT_VERSION = 4
_FORMAT_3_NEGATIVE_WORDS = {"normal", "benign", "healthy", "control", "negative", "neg", "absent", "false"}
_FORMAT_3_NEGATIVE_WORDS |= {"no", "non", "not", "without", "notumor", "nofinding", "uninfected"}


def migrate_settings(stored: dict[str, Any], info: dict[str, Any]) -> dict[str, Any]:
    """Return the `stored` settings as the current format states them. `info` is the run's run.json."""
    has_target = "=" in stored.get("operating_point", "")  # then the threshold was set for that class
    if info["format_version"] == 3 and not (has_target or stored.get("positive_label")):
        guess = _guess_format_3_positive_class(info["classes"])
        stored = {name: value for name, value in stored.items() if (name, value) != ("positive_class", guess)}
    return {
        "views": 1,
        "shift_fill": "black",
        "secure_sum": False,
        "calibrate": False,
        "tolerate": 0,
        "class_balance": 0,
        "compile": False,
        **stored,
    }


def _guess_format_3_positive_class(classes: list[str]) -> str | None:
    """Return the class that format 3 stored as positive if none was requested."""
    counts = [len(_FORMAT_3_NEGATIVE_WORDS.intersection(split_words(name))) for name in classes]
    if len(set(counts)) == 1:
        return classes[-1] if all(name.lstrip("-").isdecimal() for name in classes) else None
    if max(counts) == 1:
        return classes[counts.index(0)]
    return classes[counts.index(max(counts))] if min(counts) == 1 else classes[-1]


def get_shareable_notes(info: dict[str, Any]) -> list[str]:
    """Return the notes in a run's `info`, without those of formats 1 and 2 that may name files."""
    prefixes = ("Identical, but", "Labels are from", "The folder", "Not images", "Columns")
    return [note for note in info["notes"] if not note.startswith(prefixes)]


def get_overridden_settings(info: dict[str, Any], requested: Settings) -> dict[str, Any]:
    """Return the requested values that the run overrode. Formats 1 and 2 accept any value in `requested`."""
    return info.get("overruled", requested.model_dump(include={"batch_norm", "attack_steps", "workers"}))


def read_site_fingerprint(state_directory: Path) -> tuple[str, int]:
    """Return the data fingerprint in a site's `state_directory`, and the format version that wrote it."""
    stored = read_json(state_directory / "data.json")
    if isinstance(stored, str):
        return stored, 3 if exists(state_directory / "split.safetensors") else 2
    return stored["fingerprint"], stored["format_version"]


def migrate_format(stored: dict[str, Any]) -> ImageFormat:
    return ImageFormat(**{"decoder": 1, **stored})


def with_implied_scale(model_format: ImageFormat) -> ImageFormat:
    """Return `model_format` with the intensity scale that its window implies, if it stored none."""
    if model_format.scale or not model_format.window:
        return model_format
    low, top = model_format.window
    peak = 0 if low < 0 else top * 2 / 3
    return model_format.model_copy(update={"scale": IntensityScale(darkest=peak, usual=peak, top=top)})
