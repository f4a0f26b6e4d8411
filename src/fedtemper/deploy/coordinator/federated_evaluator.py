"""Collects the sites' evaluation counts as sums, and individually only where a site allows it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedtemper.deploy.coordinator.checks import parse_counts
from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
from fedtemper.deploy.coordinator.sums import (
    is_large_enough,
    poll_readiness,
    request_sum,
    select_contributors,
)
from fedtemper.deploy.protocol import (
    Assess,
    Contribute,
    Describe,
    Evaluated,
    Message,
    Monitor,
    Ready,
    RunAgreement,
    TensorPayload,
    build_requests,
    get_counts_layout,
)
from fedtemper.errors import FedtemperError, format_list
from fedtemper.evaluation.clinical import DecisionContext
from fedtemper.evaluation.result import CLIENT, EvaluationResult, build_evaluation_result
from fedtemper.federation.estimator import MIN_IMAGE_COUNT
from fedtemper.metrics.calibration_parameters import CalibrationParameters
from fedtemper.metrics.counts import WORST, EvalCounts, WeightedAccuracy, sum_counts
from fedtemper.metrics.ood import DISTANCE_BINS, MOMENT_COUNT, OodDetector
from fedtemper.runs.directory import Run
from fedtemper.storage import exists, read_json, write_json
from fedtemper.tensors import Tensors
from fedtemper.workflows.spec import RunSpec

_COHORTS_FILE, _DISCLOSED_FILE = "cohorts.json", "disclosed.json"
_TOPIC = "Evaluation"
_ASSESSMENT_ROUNDS = 50  # the final attacks take far longer than a round
Cohort = dict[str, str | None]  # the sites of one sum, with the token of each one's images


class NoMetricsError(FedtemperError):
    """The model is trained, but cannot be evaluated with the sites as they are."""


@dataclass(frozen=True)
class FederatedEvaluator:
    """Evaluates weights at the sites. `held_out` has each site's announced split sizes."""

    dispatcher: RequestDispatcher
    agreements: dict[str, RunAgreement]
    policy: WaitPolicy
    held_out: dict[str, dict[str, int]]
    decision: CalibrationParameters | None = None  # of the model to assess

    @property
    def _common_agreement(self) -> RunAgreement:
        """Any site's agreement, for the fields that all have in common."""
        return next(iter(self.agreements.values()))

    @property
    def spec(self) -> RunSpec:
        return self._common_agreement.spec

    def monitor(self, weights: Tensors, round_number: int) -> EvalCounts | None:
        """Return the sites' summed monitoring counts for `weights`, or None if they are unavailable in this
        round.
        """
        payload, split = TensorPayload(weights), self._common_agreement.monitored_split
        if not self.spec.schedule.secure_sum:
            cohort_counts = list(
                self._collect_unmasked(Monitor, list(self.agreements), payload, self.policy).values()
            )
            return sum_counts(cohort_counts) if cohort_counts else None
        if split == "test" and round_number == self.spec.schedule.rounds:
            return None  # the final evaluation counts the same images, perhaps with one site more or fewer
        invited = self.dispatcher.select_invited(self.agreements)
        group = [site for site in invited if self.held_out[site][split]]
        if self.policy.timeout:
            requests = self._build_requests(Monitor, group, payload, form="ready", round=round_number)
            ready = poll_readiness(self.dispatcher, _TOPIC, requests, self.policy)
            group, payload = list(select_contributors(ready)), TensorPayload()
        return self._collect_sum(Monitor, group, payload, self.policy, round_number) if group else None

    def collect_feature_statistics(self, fitted: OodDetector | None) -> Tensor | None:
        """Return the sum of the sites' feature moments or, given `fitted`, of their distance histograms."""
        length = DISTANCE_BINS if fitted else MOMENT_COUNT
        group, empty = self.dispatcher.select_invited(self.agreements), TensorPayload()
        form = "masked" if self.spec.schedule.secure_sum else "plain"
        if self.policy.timeout and form == "masked":
            requests = self._build_requests(Describe, group, empty, form="ready")
            group = list(poll_readiness(self.dispatcher, _TOPIC, requests, self.policy))
        requests = self._build_requests(Describe, group, empty, form=form, group=group, fitted=fitted)
        summed = request_sum(self.dispatcher, _TOPIC, requests, (0, length), self.policy) if group else None
        return torch.tensor(summed.decode_numbers(len(group)), dtype=torch.float64) if summed else None

    def assess(self, run: Run, weights: Tensors) -> EvaluationResult:
        """Return the final result for `weights`, pooled over the sites.

        Raise `NoMetricsError` if none contributes.
        """
        timeout = self.policy.timeout
        policy, payload = (
            replace(self.policy, timeout=timeout and _ASSESSMENT_ROUNDS * timeout),
            TensorPayload(weights),
        )
        if self.spec.schedule.secure_sum:
            cohort_counts, site_counts = self._collect_by_cohort(run, payload, policy)
            reason = (
                "no answer, no test images, or too few other sites to hide among "
                "(one that joins with --share-figures needs none)"
            )
        else:
            site_counts = self._collect_disclosable(run, list(self.agreements), payload, policy)
            cohort_counts = {(site,): counts for site, counts in site_counts.items()}
            reason = (
                f"no answer, under {MIN_IMAGE_COUNT} test images, or metrics that would reveal another site's"
            )
        silent = [site for site in self.agreements if not any(site in sites for sites in cohort_counts)]
        if not cohort_counts:
            raise NoMetricsError(
                f"There are no metrics from {format_list(silent)}: {reason}. Fix that, and repeat this."
            )
        counts, config = sum_counts(list(cohort_counts.values())), self.spec.decision
        clients = {
            (CLIENT, site): [site_counts[site].natural, site_counts[site].attacked[WORST]]
            if site in site_counts
            else [WeightedAccuracy(), WeightedAccuracy()]
            for site in self.agreements
        }
        decision_context = DecisionContext.from_config(config, self.decision)
        result = build_evaluation_result(
            replace(counts, groups=counts.groups | clients),
            self.spec.classes,
            self.spec.threat,
            decision_context,
        )
        if result["balanced"] is None:
            result["warnings"]["withheld"] = (
                f"A site that reports by itself withholds classes of under {MIN_IMAGE_COUNT} images, so "
                "there is no balanced accuracy."
            )
        if silent:
            result["warnings"]["sites"] = f"These metrics leave out {format_list(silent)}: {reason}."
        return result

    def _collect_by_cohort(
        self, run: Run, payload: TensorPayload, policy: WaitPolicy
    ) -> tuple[dict[tuple[str, ...], EvalCounts], dict[str, EvalCounts]]:
        """Return the counts of each cohort of sites, and those of the sites that share their own.

        A site's images are counted in one cohort for as long as the model lives. A sum with one site more or
        fewer than an earlier one would give that site's metrics away.
        """
        requests = self._build_requests(Assess, list(self.agreements), payload, form="ready")
        ready = select_contributors(poll_readiness(self.dispatcher, _TOPIC, requests, policy))
        cohorts, disclosed = _load_disclosures(run)
        sharing = [site for site, response in ready.items() if response.shares_metrics]
        newcomers = {
            site: response
            for site, response in ready.items()
            if not any(c.get(site) == response.images for c in cohorts)
        }
        known_sites = disclosed | set(sharing)
        hidden = newcomers.keys() - known_sites
        if len(hidden) == 1 and newcomers.keys() & disclosed:  # the others' known metrics could be subtracted
            del newcomers[hidden.pop()]
        for site in _find_exposed_sites(set(newcomers), cohorts, known_sites):
            newcomers.pop(site, None)
        if is_large_enough(newcomers) and not _find_exposed_sites(set(newcomers), cohorts, known_sites):
            cohorts.append({site: response.images for site, response in newcomers.items()})
            write_json(run.path / _COHORTS_FILE, cohorts)

        cohort_counts: dict[tuple[str, ...], EvalCounts] = {}
        for cohort in cohorts:
            if _is_complete(cohort, ready) and (
                counts := self._collect_sum(Assess, list(cohort), TensorPayload(), policy)
            ):
                cohort_counts[tuple(cohort)] = counts
        site_counts = self._collect_disclosable(run, sharing, TensorPayload(), policy)
        summed = {site for sites in cohort_counts for site in sites}
        return cohort_counts | {
            (site,): counts for site, counts in site_counts.items() if site not in summed
        }, site_counts

    def _collect_disclosable(
        self, run: Run, sites: list[str], payload: TensorPayload, policy: WaitPolicy
    ) -> dict[str, EvalCounts]:
        """Return the unmasked test counts of `sites`, and record that they were disclosed.

        A site is skipped if its counts and those disclosed earlier would leave one site in a cohort's sum.
        """
        cohorts, disclosed = _load_disclosures(run)
        for cohort in cohorts:
            hidden = cohort.keys() - disclosed
            if len(hidden - set(sites)) == 1:
                sites = [site for site in sites if site not in hidden]
        if sites:
            write_json(run.path / _DISCLOSED_FILE, sorted({*disclosed, *sites}))
        return self._collect_unmasked(Assess, sites, payload, policy)

    def _collect_sum(
        self,
        request_type: type[Monitor | Assess],
        group: list[str],
        payload: TensorPayload,
        policy: WaitPolicy,
        round_number: int = 0,
    ) -> EvalCounts | None:
        """Return the secure sum of the counts of `group`, or None if it fails."""
        layout = get_counts_layout(request_type, self._common_agreement)
        requests = self._build_requests(
            request_type, group, payload, form="masked", group=group, round=round_number
        )
        summed = request_sum(self.dispatcher, _TOPIC, requests, (0, len(layout)), policy)
        if summed is None:
            return None
        counts = layout.from_numbers(summed.decode_numbers(len(group)))
        return counts.reweight(counts.natural.images)

    def _collect_unmasked(
        self,
        request_type: type[Monitor | Assess],
        sites: list[str],
        payload: TensorPayload,
        policy: WaitPolicy,
    ) -> dict[str, EvalCounts]:
        """Return the unmasked counts of each of `sites` that responds and has enough held-out images."""
        layout = get_counts_layout(request_type, self._common_agreement)

        def read(site: str, message: Message) -> EvalCounts | None:
            if (sent := Evaluated(**message.body).counts) is None:
                return None
            split = "test" if request_type is Assess else self.agreements[site].monitored_split
            # Under secure aggregation, the announced size is only an estimate.
            image_count = None if self.spec.schedule.secure_sum else self.held_out.get(site, {}).get(split)
            return parse_counts(sent, layout, image_count)

        responses = self.dispatcher.request_all(
            _TOPIC, self._build_requests(request_type, sites, payload), read, policy
        )
        return {site: counts for site, counts in responses.items() if counts}

    def _build_requests(
        self, request_type: type[Contribute], sites: list[str], payload: TensorPayload, **fields: Any
    ) -> dict[str, Message]:
        if request_type is Assess:
            fields["decision"] = self.decision
        return build_requests(request_type, self.agreements, sites, payload, **fields)


def _load_disclosures(run: Run) -> tuple[list[Cohort], set[str]]:
    """Return the cohorts whose test counts were summed, and the sites whose own were requested."""
    cohorts_file, disclosed_file = run.path / _COHORTS_FILE, run.path / _DISCLOSED_FILE
    cohorts = read_json(cohorts_file) if exists(cohorts_file) else []
    return cohorts, set(read_json(disclosed_file) if exists(disclosed_file) else [])


def _find_exposed_sites(group: set[str], cohorts: list[Cohort], known_sites: set[str]) -> set[str]:
    """Return each site by which alone `group` differs from an earlier cohort, or from all that it overlaps.

    Most of a site's new data may be its old data, and the metrics of `known_sites` can be subtracted.
    """
    group = group - known_sites
    overlapping = [cohort.keys() - known_sites for cohort in cohorts if cohort.keys() & group]
    differences = [group ^ sites for sites in [*overlapping, set().union(*overlapping)] if sites]
    return {site for difference in differences if len(difference) == 1 for site in difference}


def _is_complete(cohort: Cohort, ready: dict[str, Ready]) -> bool:
    """Return whether every site of `cohort` is `ready`, with the same test images as before."""
    return all(site in ready and ready[site].images == images for site, images in cohort.items())
