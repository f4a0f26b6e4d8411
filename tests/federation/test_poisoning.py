"""Rules against independent arithmetic, and against poisoners in short runs."""

import importlib.util
from types import SimpleNamespace

import byzfl_rules
import numpy as np
import pytest
import torch
from helpers import QUICK, InProcessTransport, deploy, load_test_data, make_site_handler
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import trim_mean

import fedtemper
from fedtemper import UsageError
from fedtemper.deploy.protocol import RequestRejectedError
from fedtemper.federation import poisons
from fedtemper.federation.aggregation import rules
from fedtemper.federation.aggregation.anomaly_scoring import ClientAnomalyScorer
from fedtemper.federation.aggregation.robust import RobustAggregation
from fedtemper.federation.estimator import EstimatorInputs, GradientEstimator
from fedtemper.federation.messages import ClientSize, ClientUpdate, RoundPlan, TrainMetrics
from fedtemper.models.flat import ParameterSlice

SHORT = QUICK | {"clients": 10, "rounds": 20, "round_images": 400, "epsilon": 0, "partition": "iid"}


@given(st.integers(5, 12), st.integers(0, 99))
def test_rules_agree_with_numpy(clients, seed):
    updates, weights = np.random.default_rng(seed).normal(size=(clients, 7)), np.full(clients, 1 / clients)
    lengths = np.linalg.norm(updates, axis=1)
    expected = {
        "median": np.median(updates, 0),
        "trimmed-mean": trim_mean(updates, 2.1 / clients),
        "clip": (updates * np.minimum(1, np.sort(lengths)[-3] / lengths)[:, None]).mean(0),
    }
    for name, values in expected.items():
        assert rules.BUILT_IN_RULES[name](
            torch.tensor(updates), torch.tensor(weights), 2
        ).numpy() == pytest.approx(values)


@pytest.mark.skipif(not importlib.util.find_spec("byzfl"), reason="make test installs byzfl")
@pytest.mark.parametrize("clients", [5, 9, 11])
def test_rules_and_poisons_agree_with_byzfl(clients):
    right, attacks = byzfl_rules.load("aggregators"), byzfl_rules.load("attacks")
    updates = torch.randn(clients, 7, generator=torch.Generator().manual_seed(clients))
    weights, local = torch.full((clients,), 1 / clients), updates[:2]
    third_longest = float(updates.norm(dim=1).sort().values[-3])
    against = attacks.InnerProductManipulation(1.0)(updates)
    pairs = [
        (rules.compute_median(updates, weights, 2), right.Median()(updates)),
        (rules.compute_trimmed_mean(updates, weights, 2), right.TrMean(2)(updates)),
        (
            rules.compute_clipped_mean(updates, weights, 2),
            right.Average()(right.Clipping(third_longest)(updates.clone())),
        ),
        (poisons.apply_alie(local, updates)[1], attacks.ALittleIsEnough(1.5)(updates)),
        (
            poisons.manipulate_inner_product(local, updates)[1],
            against * updates.norm(dim=1).median() / against.norm(),
        ),
        (poisons.flip_sign(local, updates)[1], 10 * attacks.SignFlipping()(local[1:])),
    ]
    for first, expected in pairs:
        torch.testing.assert_close(first, expected)
    assert (byzfl_rules.best(torch.cat([updates, 1e6 * local]), weights, 2).abs() < 3).all()


def test_layer_clipping_bounds_short_update():
    honest, false = torch.tensor([[100.0, 0.01]] * 4), torch.tensor([[0.0, -50]])
    clipped = rules.clip_by_layer(torch.cat([honest, false]), [1, 1], 1)
    torch.testing.assert_close(clipped, torch.cat([honest, torch.tensor([[0, -0.01]])]))
    assert not rules.clip_by_layer(torch.tensor([[0.0], [0], [1e-24]]), [1], 1).any()


def compute_trust(rounds, update_of):
    """Ten clients whose losses are bowls around random points, at weights that wander."""
    rng, state = torch.Generator().manual_seed(0), {}
    distrust = ClientAnomalyScorer([ParameterSlice("layer.weight", 0, torch.Size((40, 25)), False)], 10)
    steady = torch.randn(1000, generator=rng)
    for _ in range(rounds):
        weights = 0.3 * torch.randn(1000, generator=rng)
        updates = weights - torch.randn(10, 1000, generator=rng)
        updates[3] = update_of(updates[3], steady)
        _, trust, state = distrust.score_updates(updates, list(range(10)), weights, 2, state)
    return trust


def test_honest_clients_keep_full_trust():
    assert compute_trust(30, lambda true, steady: true).tolist() == [1] * 10


@pytest.mark.parametrize(
    ("update_of", "left"),
    [(lambda true, steady: -true, 0), (lambda true, steady: 0.8 * true + 0.6 * steady, 0.3)],
)
def test_reversed_or_steady_update_loses_trust(update_of, left):
    assert compute_trust(30, update_of).tolist() == pytest.approx([1, 1, 1, left, 1, 1, 1, 1, 1, 1])


class MockEngine:
    def __init__(self, updates):
        self.updates = self.sizes = updates

    def run(self, broadcast, plans):
        return zip(plans, (ClientUpdate(update, TrainMetrics(1)) for update in self.updates), strict=True)


@pytest.mark.parametrize("rule", rules.BUILT_IN_RULES)
def test_false_size_buffer_or_variate_has_bounded_effect(rule):
    names = ("parameters", "buffers/mean", "variate")
    updates = [dict.fromkeys(names, torch.full((3,), value)) for value in (-1e9, 1.0, 1.0, 1.0, 1.0)]
    plans = [
        RoundPlan(1, n, weight, population_weight=weight) for n, weight in enumerate((0.96, *[0.01] * 4))
    ]
    distrust = (
        ClientAnomalyScorer([ParameterSlice("bias", 0, torch.Size((3,)), False)], 5)
        if rule == "robust"
        else None
    )
    aggregation = RobustAggregation(rules.BUILT_IN_RULES[rule], 1, distrust, frozenset({"variate"}))
    total, _ = aggregation.aggregate_updates(MockEngine(updates), {"parameters": torch.zeros(3)}, plans, {})
    assert all(0.59 < total.update[name].min() <= 1.001 for name in names)


# Without skew, ipm only shortens the sum, which Muon ignores.
@pytest.mark.parametrize(("poison", "partition"), [("sign-flip", "iid"), ("ipm", "dirichlet")])
def test_robust_rule_learns_despite_malicious_clients_and_names_them(poison, partition):
    settings = SHORT | {"partition": partition, "poisoners": 2, "combine": "robust"}
    run, honest = (fedtemper.train(**settings, poison=name) for name in (poison, "absent"))
    named = {name for name, rounds in run.result["distrusted"].items() if rounds > 5}
    assert run.result["natural"] > honest.result["natural"] - 0.1
    assert named == set(run.result["poisoning"]["poisoners"])
    assert "The robust rule distrusted client" in fedtemper.write_report(run).read_text()


@pytest.mark.parametrize("more", [{}, {"aggregator": "scaffold", "participation": 0.7, "local_steps": 2}])
def test_rule_and_evasive_poison_resume_with_their_memories(more):
    settings = SHORT | {"rounds": 5, "poisoners": 2, "poison": "evasive", "combine": "robust"} | more
    whole = fedtemper.train(**settings)
    stopped = fedtemper.train(**settings, on_round=lambda metrics: metrics["round"] == 3)
    assert fedtemper.resume(stopped).model_file.read_bytes() == whole.model_file.read_bytes()


def test_balanced_batch_evens_out_classes_and_hides_each_image_among_many():
    def batch(class_sizes, count, round_number=1):
        labels = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))
        context = SimpleNamespace(images=SimpleNamespace(labels=labels))
        size, trainer = len(labels), SimpleNamespace(device="cpu")
        rows = GradientEstimator(
            EstimatorInputs(trainer, context, ClientSize(size), size, (0,), RoundPlan(round_number, 0, 1), {})
        ).sample_balanced(count, 0.75)
        return rows, labels[rows]

    assert batch([10_000, 16], 7000)[1].float().mean() == pytest.approx(2 / 12, abs=0.03)
    for sizes, count in (([38, 1, 1], 32), ([1000, 1], 200), ([1000, 1, 2], 63)):
        assert all(batch(sizes, count, index)[0].bincount().max() <= count / 32 for index in range(20))
    assert sorted(batch([9, 1], 32)[0].tolist()) == list(range(10))


@pytest.mark.parametrize("combine", ["robust", "clip"])
@pytest.mark.parametrize("scale", [0, 1e-24, 1e15])
def test_zero_tiny_or_huge_updates_raise_nothing(combine, scale):
    def poison(local, honest):
        return scale * torch.ones_like(local)

    run = fedtemper.train(**QUICK, poisoners=1, combine=combine, poison=poison)
    assert run.is_finished


@pytest.mark.parametrize("scale", [0, 1e-24, 1e17])
def test_two_updates_are_aggregated_at_any_norm(scale):
    distrust, state = ClientAnomalyScorer([ParameterSlice("weight", 0, torch.Size((2, 3)), False)], 2), {}
    updates = torch.tensor([[scale], [1.0]]) * torch.arange(6)
    for _ in range(3):
        clipped, trust, state = distrust.score_updates(updates, [0, 1], torch.ones(6), 0, state)
    assert torch.equal(clipped, updates) and trust.tolist() == [1, 1]


def test_only_holder_of_class_is_not_shut_out():
    settings = SHORT | {"partition": "one-class", "rounds": 40}
    by_class = fedtemper.train(**settings, combine="robust").result["per_class"]
    assert min(row["sensitivity"]["value"] for row in by_class) > 0.7


def test_mean_is_vulnerable_to_sign_flip_and_backdoor():
    assert fedtemper.train(**SHORT, poisoners=2).result["natural"] < 0.3
    backdoored = fedtemper.train(**SHORT, poisoners=3, poison="backdoor")
    assert backdoored.result["poisoning"]["backdoor_success"]["value"] > 0.8


def test_cross_validation_pools_backdoor_success_of_its_folds():
    run = fedtemper.train(**SHORT | {"rounds": 2}, poisoners=3, poison="backdoor", folds=2)
    pooled, *folds = (
        item.result["poisoning"] for item in (run, *map(fedtemper.Run, run.path.glob("folds/*")))
    )
    assert pooled["poisoners"] == folds[0]["poisoners"]
    assert pooled["backdoor_success"]["samples"] == sum(fold["backdoor_success"]["samples"] for fold in folds)
    assert "The backdoor turns" in fedtemper.write_report(run).read_text()


def test_loss_that_is_driven_up_is_detected_and_last_good_model_kept():
    def from_round_16(local, honest):
        rounds.append(None)
        return local if len(rounds) < 16 else -50 * local

    rounds = []
    run = fedtemper.train(**SHORT | {"rounds": 40}, poisoners=2, poison=from_round_16, secure_sum=True)
    assert run.metrics()[-1]["natural"] < 0.5 and run.result["natural"] > 0.85
    assert "driven-up" in run.result["warnings"]


def test_deployment_uses_rule_only_if_sites_allow_plain_updates():
    def sites(prefix, **local):
        parts = {str(n): (digits.get_stored()[n::3], digits.labels[n::3]) for n in range(3)}
        return InProcessTransport(
            {n: make_site_handler(d, f"{prefix}-{n}", near_copies=False, **local) for n, d in parts.items()}
        )

    digits, settings = (
        load_test_data("digits").images,
        {"model": "mcmahan", "rounds": 2, "attacks": "fgsm", "combine": "robust"},
    )
    with pytest.raises(RequestRejectedError, match="--allow-plain"):
        deploy(sites("careful"), "refused", **settings)
    result = deploy(sites("open", allow_plain=True), **settings).result
    assert "distrusted" in result and not result["privacy"]["secure_sum"] and result["operating_point"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"combine": "median", "tolerate": 3}, "Lower --tolerate"),
        ({"combine": "median", "secure_sum": True}, "excludes --secure-sum"),
        ({"combine": "mediam"}, "Did you mean median"),
        ({"class_balance": 0.5, "dp_epsilon": 3}, "Leave --class-balance out"),
        ({"class_balance": 0.5, "aggregator": "fedavg"}, "needs --aggregator gradient"),
        ({"poisoners": 5}, "fewer than the clients"),
        ({"attacks": [lambda model, images, labels, threat: 1 - images]}, "within the linf ball"),
    ],
)
def test_invalid_poisoning_settings_are_rejected(given, message):
    with pytest.raises(UsageError, match=message):
        fedtemper.train(**QUICK | given)
