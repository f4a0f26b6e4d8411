"""A grid of runs: what `compare` is asked for, from flags or from a file's [compare] table."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeInt

from fedtemper.config.resolve import normalize_keys, resolve_settings, validate_settings, with_absolute_paths
from fedtemper.config.types import Schema, split_comma_list
from fedtemper.errors import UsageError

Listed = BeforeValidator(split_comma_list)


class Grid(Schema):
    recipes: Annotated[list[str], Listed] = []  # noqa: RUF012 (pydantic copies defaults)
    seeds: Annotated[list[NonNegativeInt], Listed] = []  # noqa: RUF012
    vary: dict[str, Annotated[list[Any], Listed]] = {}  # noqa: RUF012
    variants: dict[str, dict[str, Any]] = {}  # noqa: RUF012 (named settings, beside the recipes)
    references: Annotated[list[Literal["alone", "pooled"]], Listed] = []  # noqa: RUF012


@dataclass(frozen=True)
class Study:
    out: str | None
    rows: dict[str, list[dict[str, Any]]]  # for each label, the settings of its runs
    references: list[str]


def plan_study(overrides: dict[str, Any], flags: dict[str, Any], config: Path | None = None) -> Study:
    """Expand the grid in `overrides` and `flags`, and validate every run's settings.

    `config` is their TOML file.
    """
    shared = dict(overrides)
    out, table = shared.pop("out", None), shared.pop("compare", {})
    if not isinstance(table, dict):
        raise UsageError("Write compare as one table: a line [compare], and under it recipes = [...].")
    grid = validate_settings(Grid, table | flags)
    beside_file = config.parent if config else Path.cwd()
    beside_varied = Path.cwd() if "vary" in flags else beside_file
    choices = {recipe: {"recipe": recipe} for recipe in grid.recipes}
    choices |= {
        name: with_absolute_paths(normalize_keys(values), beside_file)
        for name, values in grid.variants.items()
    }
    varied = normalize_keys(grid.vary)
    seeds = list(dict.fromkeys(grid.seeds)) or [resolve_settings(shared).seed]
    rows = {}
    for name, choice in (choices or {resolve_settings(shared).recipe: {}}).items():
        for values in product(*varied.values()):
            point = dict(zip(varied, values, strict=True))
            label = " ".join([name, *(f"{key}={value}" for key, value in point.items())])
            point |= with_absolute_paths(point, beside_varied)
            rows[label] = [{**shared, **choice, "seed": seed, **point} for seed in seeds]
            resolve_settings(rows[label][0])
    return Study(out, rows, list(grid.references))
