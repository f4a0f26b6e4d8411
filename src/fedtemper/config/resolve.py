"""Resolution and validation of settings. Flags override the file, and the file overrides the recipe."""

import importlib
import os
import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from fedtemper.config.finetuning import get_backbone_defaults, needs_backbone, validate_backbone_settings
from fedtemper.config.private import get_private_defaults, validate_private_settings
from fedtemper.config.recipes import (
    BUILT_IN_DATA,
    DEFAULT_BACKBONE,
    L2_EPSILONS,
    METHODS,
    MODEL_NAMES,
    NEVER_FLIPPED,
    POISONS,
    RECIPE_ON_DATA,
    RECIPES,
    RULES,
)
from fedtemper.config.resolved import has_shifted_views
from fedtemper.config.settings import Settings
from fedtemper.config.sources import detect_official_set
from fedtemper.config.types import OBJECT, SITES, Schema
from fedtemper.errors import UsageError, suggest_closest_name, to_cli_flag

_PATHS = ("data", "data_dir", "init", "weights")
_HOW_TO_QUOTE = "Put single quotes around paths, words and fractions: data = 'C:\\scans', epsilon = '8/255'."


def merge_settings(
    overrides: Mapping[str, Any], config: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Merge the TOML file `config` with `overrides`.

    A directory of official files becomes that built-in set.
    """
    chosen = {
        **(_read_user_config(Path(config)) if config else {}),
        **with_absolute_paths(overrides, Path.cwd()),
    }
    data = str(chosen.get("data", OBJECT))
    if data not in (OBJECT, *BUILT_IN_DATA) and (name := detect_official_set(Path(data))):
        chosen |= {"data": name, "data_dir": data}
    return chosen


def resolve_settings(chosen: Mapping[str, Any]) -> Settings:
    """Return validated settings, with the defaults of the recipe and the data for what `chosen` omits."""
    if "compare" in chosen:
        raise UsageError("This file describes a comparison. Run it with: fedtemper compare --config FILE")
    explicit = validate_settings(Settings, chosen)
    if explicit.recipe not in RECIPES:
        raise UsageError(
            f"There is no recipe {explicit.recipe}. {suggest_closest_name(explicit.recipe, RECIPES)}"
        )
    defaults = {
        **BUILT_IN_DATA.get(explicit.data, {}),
        **RECIPES[explicit.recipe],
        **RECIPE_ON_DATA.get((explicit.recipe, explicit.data), {}),
        "epsilon": get_default_epsilon(explicit.data, explicit.norm),
    }
    if explicit.dp_epsilon and explicit.recipe == "temper":
        defaults |= get_private_defaults(
            explicit.norm, explicit.epsilon if "epsilon" in chosen else defaults["epsilon"]
        )
    if explicit.combine != "mean":
        defaults["secure_sum"] = False
    if chosen.get("model", "auto") == "auto" and needs_backbone(explicit):
        chosen = {**chosen, "model": DEFAULT_BACKBONE}
    defaults |= get_backbone_defaults(validate_settings(Settings, {**defaults, **chosen}))
    if explicit.operating_point != "auto":
        defaults["calibrate"] = True
    settings = validate_settings(Settings, {**defaults, **chosen})
    if settings.validation is None and not settings.calibrate:
        settings = settings.model_copy(update={"validation": 0})
    _validate_combinations(settings)
    validate_backbone_settings(settings)
    validate_private_settings(settings)
    return settings


def get_default_epsilon(data: str, norm: str) -> float:
    if norm == "l2":
        return L2_EPSILONS.get(data, 0.5)
    return BUILT_IN_DATA.get(data, {}).get("epsilon", 8 / 255)


def validate_settings[S: Schema](schema: type[S], values: Mapping[str, Any]) -> S:
    """Return `values` as an instance of `schema`, or raise a `UsageError` that names the flags."""
    try:
        checked = schema.model_validate(values)
    except ValidationError as error:
        raise UsageError(
            "\n".join(_format_validation_error(schema, problem) for problem in error.errors())
        ) from None
    for name, value in values.items():
        if value is True and type(getattr(checked, name, None)) in (int, float):
            raise UsageError(f"{to_cli_flag(name)} cannot be {value}: it should be a number.")
    return checked


def _format_validation_error(schema: type[Schema], problem: Any) -> str:
    name, value = str(problem["loc"][0]), problem["input"]
    if problem["type"] == "extra_forbidden" and isinstance(value, dict):
        return f"There is no table [{name}]. Put settings at the top of the file, under no heading."
    if problem["type"] == "extra_forbidden":
        return f"There is no setting {name}. {suggest_closest_name(name, schema.model_fields)}"
    if problem["type"] == "missing":
        return f"Give {to_cli_flag(name)}."
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].split("'")[1::2]
        return f"{to_cli_flag(name)} cannot be {value}. {suggest_closest_name(str(value), choices)}"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{to_cli_flag(name)} cannot be {value}: {reason}{'' if reason[-1] in '.?' else '.'}"


def _validate_combinations(settings: Settings) -> None:
    """Raise `UsageError` for unknown names and for settings that exclude each other."""
    for category, known in (
        ("model", MODEL_NAMES),
        ("method", METHODS),
        ("combine", RULES),
        ("poison", POISONS),
    ):
        name = getattr(settings, category)
        if name not in known and name != OBJECT and ":" not in name:
            raise UsageError(f"There is no {category} {name}. {suggest_closest_name(name, known)}")
    if settings.augment == "shift-flip" and settings.data in NEVER_FLIPPED:
        raise UsageError("A mirrored digit is not that digit. Use --augment shift or --augment none.")
    if has_shifted_views(settings.views or 1, settings.augment) and (
        settings.augment == "none" or not settings.shift
    ):
        raise UsageError("These --views need training on shifts: use --augment shift, with --shift above 0.")
    if settings.operating_point != "auto" and not settings.calibrate:
        raise UsageError("An --operating-point is found by calibrating. Leave --no-calibrate out.")
    if settings.combine != "mean" and settings.secure_sum:
        raise UsageError(f"--combine {settings.combine} must see each update, so it excludes --secure-sum.")
    if settings.class_balance and settings.aggregator != "gradient":
        raise UsageError(
            "Local epochs take every image once, so --class-balance needs --aggregator gradient."
        )
    if settings.class_order and settings.task != "ordinal":
        raise UsageError("--class-order needs --task ordinal.")
    if settings.fold and settings.fold > (settings.folds or 0):
        raise UsageError("--fold should be from 1 to --folds.")
    if settings.scarce_clients > settings.clients and settings.partition != "by-site":
        raise UsageError(f"--scarce-clients should be at most --clients ({settings.clients}).")


def read_toml(path: Path) -> dict[str, Any]:
    """Return the settings in the TOML file `path`, with relative paths resolved against its directory."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        hint = f". {_HOW_TO_QUOTE}" if isinstance(error, tomllib.TOMLDecodeError) else ""
        raise UsageError(f"Cannot read {path} as a UTF-8 TOML file: {error}{hint}") from None
    return with_absolute_paths(normalize_keys(values), path.parent)


def _read_user_config(path: Path) -> dict[str, Any]:
    values = read_toml(path)
    for name in (*_PATHS, "out"):
        if re.search(r"[\x00-\x1f]", str(values.get(name))):  # as \t makes of "scans\train"
            raise UsageError(f"In {path}, a backslash in {name} became a control character. {_HOW_TO_QUOTE}")
    if isinstance(values.get("out"), str) and values["out"]:
        values["out"] = _resolve_path(path.parent, values["out"])
    return values


def _resolve_path(base: Path, path: str | os.PathLike[str]) -> str:
    return str(base / os.path.expanduser(path))  # noqa: PTH111 (Path's raises on ~$labels.xlsx)


def normalize_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with hyphens in keys replaced by underscores."""
    return {name.replace("-", "_"): value for name, value in values.items()}


def with_absolute_paths(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Return `values` without None, and with paths resolved against `base`."""
    result = {name: value for name, value in values.items() if value is not None}
    for name in _PATHS:
        value = result.get(name)
        is_name = name == "data" and isinstance(value, str) and value in (*BUILT_IN_DATA, OBJECT, SITES)
        if isinstance(value, str | os.PathLike) and value and not is_name:
            result[name] = os.path.abspath(_resolve_path(base, value))  # noqa: PTH100 (keeps links)
    return result


def to_toml(settings: Settings) -> str:
    return tomli_w.dumps(settings.model_dump(exclude_none=True, exclude={"out"}))


def get_code_name(code: Any) -> str:
    """Return the `module:name` that the settings store for a function or class, or `code`
    if it is a string.
    """
    if isinstance(code, str):
        return code
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{named.__qualname__}"


def import_object(path: str) -> Any:
    """Import `package.module:name`. As with `python -m`, the current directory is searched too."""
    module, _, name = path.partition(":")
    is_added = not module.startswith("fedtemper.") and str(Path.cwd()) not in sys.path
    if is_added:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UsageError(
            f"Cannot import {path}: {error}. Give package.module:name, installed or in the current directory."
        ) from None
    finally:
        if is_added:
            sys.path.remove(str(Path.cwd()))
