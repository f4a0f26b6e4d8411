"""A site's side of differential privacy. It validates the settings, and charges its budget before sending."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fedtemper.config.recipes import METHODS
from fedtemper.config.settings import DisclosureSettings
from fedtemper.deploy.protocol import FitHead, RequestRejectedError, RunAgreement, Train
from fedtemper.federation.messages import ClientUpdate, TrainMetrics
from fedtemper.federation.private.estimator import add_missing_noise, compute_client_noise_std
from fedtemper.privacy.accounting import SampledGaussian, compute_dp_epsilon
from fedtemper.privacy.budget import BudgetExceededError, PrivacyBudget
from fedtemper.privacy.randomness import Randomness
from fedtemper.privacy.response_cache import AlreadyAnsweredError, RequestKey, ResponseCache
from fedtemper.progress import Progress
from fedtemper.tensors import Tensors


def require_privacy(settings: DisclosureSettings, is_private: bool) -> None:
    if settings.max_dp_epsilon and not is_private:
        raise RequestRejectedError(
            "budget",
            "This is not a differentially private training run, and under --max-dp-epsilon this site takes "
            "part in no other.",
        )


def open_budget(settings: DisclosureSettings) -> PrivacyBudget:
    assert settings.identity
    return PrivacyBudget(Path(settings.identity).with_suffix(".spent.json"), settings.max_dp_epsilon)


def _raise_if_too_coarse(unit: float, noise_std: float) -> None:
    if unit > noise_std / 4:
        raise RequestRejectedError(
            "budget", "The coordinator asks for a scale that would round the noise away."
        )


class PrivateSite:
    """Releases noised updates. The constructor rejects a run that would exceed the budget."""

    def __init__(
        self, agreement: RunAgreement, settings: DisclosureSettings, state: Path, progress: Progress
    ) -> None:
        spec = agreement.spec
        assert spec.privacy
        self.agreement, self.config, self.response_cache = (
            agreement,
            spec.privacy,
            ResponseCache(state / "ledger"),
        )
        couples_images = spec.method.method == "naivefat" or spec.method.method not in METHODS
        is_unaccounted = spec.client.batch_norm == "batch" or any(
            m.synthetic_images for m in agreement.members
        )
        is_unequal = spec.schedule.sampling != "all" or spec.schedule.participation < 1
        if (
            couples_images
            or is_unaccounted
            or is_unequal
            or (self.config.shares_noise and not spec.schedule.secure_sum)
        ):
            raise RequestRejectedError(
                "budget", "The coordinator's settings would break the guarantee that it states."
            )
        self.planned = SampledGaussian(
            self.config.sampling_rate, self.config.noise_multiplier, spec.schedule.rounds
        )
        self.budget = open_budget(settings)
        with self._convert_budget_errors():
            self.budget.approve(agreement.run_key, self.planned)
        if compute_dp_epsilon((self.planned,), self.config.delta) > self.config.epsilon + 0.01:
            raise RequestRejectedError(
                "budget", "The coordinator's noise is too little for the DP epsilon that it states."
            )
        progress.print_note(
            f"DP epsilon spent so far: {self.budget.compute_spent_epsilon():.2f}, by {self.budget.path}."
        )
        # The budget must hold even if the coordinator has invented the other sites.
        self.relies_on_others = bool(settings.roster or not settings.max_dp_epsilon)
        if self.config.shares_noise and not self.relies_on_others:
            progress.print_note(
                "Without --roster, this site adds all the noise itself, which costs accuracy."
            )

    def release(
        self, request_key: RequestKey, request: Train, compute: Callable[[], ClientUpdate]
    ) -> ClientUpdate:
        """Return the round's single noised update, however often it is requested.

        Raise `AlreadyAnsweredError` on a conflict.
        """
        site_count, images = (
            len(self.agreement.members),
            sum(item.train_images for item in self.agreement.members),
        )
        noise_in_the_sum = compute_client_noise_std(self.config, site_count) / (
            self.config.sampling_rate * images
        )
        for exponent in request.exponents or ():
            _raise_if_too_coarse(2.0**exponent, noise_in_the_sum)

        def create_response(_is_repeat: bool) -> Tensors:
            group = self._count_trusted_sites(request)
            reply = add_missing_noise(
                compute(), self.agreement.local_member.train_images, self.config, site_count, group
            )
            with self._convert_budget_errors():
                self.budget.spend_round(self.agreement.run_key, self.planned)
            public = torch.tensor([reply.metrics.images], dtype=torch.float64)
            return {name: value.cpu() for name, value in reply.update.items()} | {"public": public}

        update = dict(
            self.response_cache.get_or_create(
                replace(request_key, purpose="noised", exponents=None), create_response
            )
        )
        image_count = int(update.pop("public")[0])
        return ClientUpdate(update, TrainMetrics(images=image_count))

    def release_statistic(
        self, request_key: RequestKey, request: FitHead, compute: Callable[[], Tensor]
    ) -> Tensor:
        """Return `compute()`, whose L2 sensitivity is 1, with noise that is drawn and charged once."""
        noise_std = compute_client_noise_std(self.config, self._count_trusted_sites(request))
        _raise_if_too_coarse(self.agreement.head_encoding.unit, noise_std)

        def create_response(_is_repeat: bool) -> Tensors:
            values = compute()
            with self._convert_budget_errors():
                self.budget.spend_round(self.agreement.run_key, self.planned)
            return {
                "values": values + noise_std * Randomness.from_system_entropy().sample_normal(len(values))
            }

        noised_key = replace(request_key, purpose=f"noised{request_key.purpose}")
        try:
            return self.response_cache.get_or_create(noised_key, create_response)["values"]
        except AlreadyAnsweredError:
            raise RequestRejectedError(
                "budget", "The coordinator asks for a second private sum in one round."
            ) from None

    def _count_trusted_sites(self, request: Train | FitHead) -> int:
        """Return the number of sites that share the noise of this site's response to `request`."""
        return len(request.group) if request.form == "masked" and self.relies_on_others else 1

    @contextmanager
    def _convert_budget_errors(self) -> Iterator[None]:
        try:
            yield
        except BudgetExceededError as error:
            raise RequestRejectedError(
                "budget",
                f"This run would take this site's DP epsilon from {error.spent:.2f} to {error.needed:.2f}, "
                f"past its --max-dp-epsilon of {self.budget.max_epsilon:g}. The record is in "
                f"{self.budget.path}.",
            ) from None
