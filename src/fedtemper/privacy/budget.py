"""A site's privacy budget over all its runs. It never rolls back.

A coordinator chooses each run after it has seen the earlier ones, so the runs are admitted by a Renyi filter
(Feldman and Zrnic, 2021), at one order that is fixed before the first release. A first run may instead be
admitted by its tighter privacy-loss distribution, and is then charged in full.
"""

from pathlib import Path

from filelock import FileLock
from pydantic import PositiveInt, ValidationError

from fedtemper.config.types import Schema
from fedtemper.privacy.accounting import (
    DEFAULT_DELTA,
    SampledGaussian,
    choose_renyi_order,
    compute_dp_epsilon,
    compute_renyi_epsilon,
)
from fedtemper.storage import create_corruption_error, exists, read_json, write_text


class BudgetExceededError(Exception):
    def __init__(self, needed: float, spent: float) -> None:
        self.needed, self.spent = needed, spent


class BudgetEntry(Schema):
    sampling_rate: float
    noise_multiplier: float
    rounds: PositiveInt  # that were released
    reserved_rounds: int = 0  # all planned rounds, for a run that the filter alone would not admit

    @property
    def charged(self) -> SampledGaussian:
        return SampledGaussian(
            self.sampling_rate, self.noise_multiplier, max(self.rounds, self.reserved_rounds)
        )


class BudgetFile(Schema):
    format_version: int = 2
    renyi_order: PositiveInt | None = None
    runs: dict[str, BudgetEntry] = {}  # noqa: RUF012 (pydantic copies defaults)


class PrivacyBudget:
    """`max_epsilon` is the highest DP epsilon that the operator allows, at the usual delta."""

    def __init__(self, path: Path, max_epsilon: float | None) -> None:
        self.path, self.max_epsilon = path, max_epsilon

    def list_run_keys(self) -> list[str]:
        """Return the key of each run that has spent any of the budget."""
        return [key.partition(" ")[0] for key in self._load().runs]

    def compute_spent_epsilon(self) -> float:
        """Return the DP epsilon of all recorded runs together, at the default delta."""
        stored = self._load()
        return self._compute_epsilon([entry.charged for entry in stored.runs.values()], stored.renyi_order)

    def approve(self, run_key: str, planned: SampledGaussian) -> None:
        """Raise `BudgetExceededError` unless all `planned` rounds fit beside the other runs."""
        self._require_room(self._load(), _get_entry_key(run_key, planned), planned)

    def spend_round(self, run_key: str, planned: SampledGaussian) -> None:
        """Record one more round of the run, or raise `BudgetExceededError`."""
        with FileLock(self.path.with_suffix(".lock")):
            stored, key = self._load(), _get_entry_key(run_key, planned)
            round_count = 1 + (stored.runs[key].rounds if key in stored.runs else 0)
            self._require_room(stored, key, planned._replace(rounds=max(round_count, planned.rounds)))
            order = stored.renyi_order or self._choose_order(planned)
            is_reserved = self.max_epsilon and compute_renyi_epsilon((planned,), order) > self.max_epsilon
            entry = BudgetEntry(
                **planned._replace(rounds=round_count)._asdict(),
                reserved_rounds=planned.rounds if is_reserved else 0,
            )
            updated = BudgetFile(renyi_order=order, runs=stored.runs | {key: entry})
            write_text(self.path, updated.model_dump_json(indent=1) + "\n")

    def _require_room(self, stored: BudgetFile, key: str, planned: SampledGaussian) -> None:
        runs = [entry.charged for other_key, entry in stored.runs.items() if other_key != key] + [planned]
        if (
            self.max_epsilon
            and (needed := self._compute_epsilon(runs, stored.renyi_order)) > self.max_epsilon
        ):
            raise BudgetExceededError(needed, self.compute_spent_epsilon())

    def _compute_epsilon(self, runs: list[SampledGaussian], order: int | None) -> float:
        if len(runs) <= 1:  # nothing was chosen adaptively
            return compute_dp_epsilon(tuple(runs), DEFAULT_DELTA)
        return compute_renyi_epsilon(tuple(runs), order or self._choose_order(runs[0]))

    def _choose_order(self, first_run: SampledGaussian) -> int:
        return choose_renyi_order(self.max_epsilon or compute_dp_epsilon((first_run,), DEFAULT_DELTA))

    def _load(self) -> BudgetFile:
        stored = read_json(self.path) if exists(self.path) else {}
        try:
            # Version 1 was the mapping of runs alone.
            return BudgetFile.model_validate(stored if "format_version" in stored else {"runs": stored})
        except ValidationError as error:
            raise create_corruption_error(self.path, error.errors()[0]["msg"]) from None


def _get_entry_key(run_key: str, planned: SampledGaussian) -> str:
    return f"{run_key} {planned.sampling_rate} {planned.noise_multiplier}"
