"""Value types that read the same from a flag, a TOML file and Python."""

import os
import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from fedtemper.config.recipes import ALGORITHMS
from fedtemper.errors import suggest_closest_name

MIN_SIDE = 8
ATTACKS = ("fgsm", "bim", "pgd", "cw", "triage", "apgd", "autoattack")
DEFAULT_ATTACKS = ("fgsm", "bim", "pgd", "cw", "triage")

# Stands in the settings for a model or data set that was passed from Python.
OBJECT = "<object>"
# And for the data of a deployment, which stays at the sites.
SITES = "<sites>"


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def _parse_number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        numerator, slash, denominator = value.partition("/")
        return float(Decimal(numerator) / Decimal(denominator if slash else 1))
    except ArithmeticError:
        raise ValueError("it should be a number or a fraction, such as 0.1 or 8/255") from None


def _validate_epsilon(value: float, info: ValidationInfo) -> float:
    if info.data.get("norm") != "linf":  # or is not known yet
        if not 0 <= value <= 100:
            raise ValueError("it should be from 0 to 100")
        return value
    if value >= 1:
        raise ValueError(f"pixels run from 0 to 1 here. Did you mean {value:g}/255?")
    if not 0 <= value <= 0.5:
        raise ValueError("it should be from 0 to 0.5, such as 8/255")
    return value


def format_epsilon(epsilon: float) -> str:
    """Return `epsilon` as a fraction such as 8/255 if it is one, and otherwise as a decimal."""
    levels = epsilon * 255
    is_in_levels = epsilon and abs(4 * levels - round(4 * levels)) < 1e-6 and levels < 50
    is_decimal = abs(epsilon - round(epsilon, 3)) < 1e-9
    return f"{levels:.4g}/255" if is_in_levels and not is_decimal else f"{epsilon:.3g}"


def split_comma_list(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _parse_size(value: Any) -> Any:
    sides = re.split("[x,]", str(value)) if isinstance(value, str | int) else list(value)
    return sides * 2 if len(sides) == 1 else sides


def _validate_window(value: tuple[float, float]) -> tuple[float, float]:
    if value[0] >= value[1]:
        raise ValueError("it should be LOW,HIGH with LOW below HIGH")
    return value


def _validate_attacks(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if name not in ATTACKS and ":" not in name:
            raise ValueError(f"there is no attack {name}. {suggest_closest_name(name, ATTACKS)}")
    if not names:
        raise ValueError(f"it should name at least one of {', '.join(ATTACKS)}")
    return tuple(dict.fromkeys(names))


def _validate_algorithm(name: str) -> str:
    if name not in ALGORITHMS:
        raise ValueError(f"there is no such algorithm. {suggest_closest_name(name, ALGORITHMS)}")
    return name


def _validate_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError("it should be auto, cpu, cuda or cuda:N")
    return name


def _validate_views(count: int) -> int:
    if count not in (1, 2, 4):
        raise ValueError("it should be 1, 2 or 4")
    return count


def _parse_layout(text: str) -> str:
    if text == "auto":
        return text
    levels = re.split(r"[/\\]", text.lower().strip("/\\ "))
    named = [level for level in levels if level != "_"]
    if not set(named) <= {"class", "patient", "site", "split"} or len(set(named)) < len(named):
        raise ValueError("each level should be class, patient, site, split or _, such as patient/class")
    if "class" not in named:
        raise ValueError("one level should be class")
    return "/".join(levels)


def _validate_pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is no regular expression ({error})") from None
    return text


def _parse_fingerprint(text: str) -> str:
    digits = re.sub(r"[\W_]", "", text).lower()
    if digits != "show" and not re.fullmatch("[0-9a-f]{40}", digits):
        raise ValueError("it should be show, or the 40 digits and letters that `site join` prints")
    return digits


def _parse_operating_point(text: str) -> str:
    category, _, level = "".join(text.lower().split()).partition("=")
    if category in ("auto", "accuracy", "balanced") and not level:
        return category
    if category not in ("sensitivity", "specificity") or not level:
        raise ValueError("it should be auto, accuracy, balanced, sensitivity=0.95 or specificity=0.95")
    fraction = _parse_number(level.removesuffix("%")) / (100 if level.endswith("%") else 1)
    if not 0 < fraction < 1:
        raise ValueError("its level should be between 0 and 1, such as 0.95 or 95%")
    return f"{category}={fraction:g}"


def _coerce_text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if isinstance(value, int) else value


Text = Annotated[str, Field(min_length=1), BeforeValidator(_coerce_text)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_parse_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_parse_number)]
AboveZeroToOne = Annotated[float, Field(gt=0, le=1), BeforeValidator(_parse_number)]
ZeroToBelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_parse_number)]
Epsilon = Annotated[float, BeforeValidator(_parse_number), AfterValidator(_validate_epsilon)]
IterationCount = Annotated[int, Field(gt=0, le=1_000_000)]
ThreadCount = Annotated[int, Field(gt=0, le=1024)]
Side = Annotated[int, Field(ge=MIN_SIDE, le=4096)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_parse_size)]
Window = Annotated[tuple[float, float], BeforeValidator(split_comma_list), AfterValidator(_validate_window)]
Attacks = Annotated[tuple[str, ...], BeforeValidator(split_comma_list), AfterValidator(_validate_attacks)]
Radii = Annotated[tuple[NonNegative, ...], BeforeValidator(split_comma_list), Field(min_length=1)]
Device = Annotated[str, BeforeValidator(str), AfterValidator(_validate_device)]
Pattern = Annotated[str, AfterValidator(_validate_pattern)]
Fingerprint = Annotated[str, AfterValidator(_parse_fingerprint)]
OperatingPoint = Annotated[str, AfterValidator(_parse_operating_point)]
Prevalence = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_parse_number)]
Columns = Annotated[tuple[Text, ...], BeforeValidator(split_comma_list)]
Layout = Annotated[str, AfterValidator(_parse_layout)]
Views = Annotated[int, AfterValidator(_validate_views)]
AlgorithmName = Annotated[str, AfterValidator(_validate_algorithm)]
OptimizerName = Literal["sgd", "momentum", "adam", "muon"]
Norm = Literal["linf", "l2"]
Precision = Literal["auto", "float32", "bfloat16"]


def define_setting(default: Any, description: str) -> Any:
    return Field(default, description=description)
