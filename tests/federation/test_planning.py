import pytest
import torch
from helpers import make_planner

from fedtemper.federation.attack_schedule import AttackStepScheduler
from fedtemper.federation.messages import ClientSize, TrainMetrics
from fedtemper.federation.optimizers.muon import compute_muon_direction, orthogonalize
from fedtemper.seeding import create_generator
from fedtemper.workflows.auto_settings import choose_round_images

SIZES = [ClientSize(9000), ClientSize(900), ClientSize(90), ClientSize(10)]


def make_plans(round_number=1, sizes=SIZES, **overrides):
    planner = make_planner(sizes, **{"round_images": 1000, **overrides})
    return planner.plan_round(round_number, planner.schedule.attack_steps)


def test_slices_are_proportional_with_floor_that_leaves_weights_alone():
    assert [(plan.images, plan.weight) for plan in make_plans(rounds=1)] == [
        (900, 0.9),
        (90, 0.09),
        (32, 0.009),
        (10, 0.001),
    ]


def test_slices_grow_fourfold_around_round_size():
    totals = [make_plans(index, [ClientSize(9000)])[0].images for index in range(1, 151)]
    assert (totals[0], sum(totals), totals[-1]) == (404, 150_000, 1596)


def test_epsilon_warms_up_over_fifth_of_rounds():
    assert [make_plans(index)[0].threat.epsilon for index in (3, 15, 30, 150)] == pytest.approx(
        [0.01, 0.05, 0.1, 0.1]
    )


def test_papers_attack_takes_ten_quarter_steps():
    plan = make_plans(recipe="gear")[0]
    assert (plan.attack_steps, plan.step_size, plan.images) == (10, 0.025, 9000)


def test_sampled_clients_change_by_round_and_their_weights_sum_to_one():
    rounds = [make_plans(index, participation=0.5) for index in range(1, 12)]
    assert {len(chosen) for chosen in rounds} == {2}
    assert {plan.client for chosen in rounds for plan in chosen} == {0, 1, 2, 3}
    assert [sum(plan.weight for plan in chosen) for chosen in rounds] == pytest.approx([1] * 11)


def test_stratified_clients_train_on_equally_many_images_and_weigh_same():
    assert {(plan.images, plan.weight) for plan in make_plans(recipe="stratified")} == {(10, 0.25)}


def test_naivefat_can_attack_on_fraction_of_clients():
    assert sorted(plan.attack_steps for plan in make_plans(recipe="naivefat", share_of="clients")) == [
        0,
        0,
        10,
        10,
    ]


@pytest.mark.parametrize(("found", "steps"), [(26, 1), (5, 10)])
def test_attack_scheduler_adds_steps_only_while_training_attack_misses_many_errors(found, steps):
    guard = AttackStepScheduler(1)
    for _ in range(30):
        guard = guard.update(
            TrainMetrics(probed=48, broken_by_training_attack=found, broken_by_any_attack=30)
        )
    assert guard.steps == steps


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalising_keeps_singular_vectors_and_levels_singular_values(shape):
    matrix = torch.randn(shape, generator=create_generator(0))
    left, _, correct = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize(matrix) @ correct.T
    torch.testing.assert_close(core, core.diagonal().diag(), atol=1e-4, rtol=0)
    assert 0.6 < core.diagonal().min() < core.diagonal().max() < 1.25


def test_zero_gradient_gives_zero_step():
    zeros = torch.zeros(4, 9, 3)
    assert not compute_muon_direction(zeros, zeros, {}, 1)[0].any()


@pytest.mark.parametrize(("round_images", "probes"), [(300, 12), (150, 6), (10, 3)])
def test_tiny_rounds_are_probed_less_often(round_images, probes):
    rounds = [make_plans(index, round_images=round_images) for index in range(1, 13)]
    assert sum(bool(plan.probe_images) for planned in rounds for plan in planned) == probes


def test_attack_scheduler_is_unchanged_without_probe():
    assert AttackStepScheduler(1, errors=9, missed=4).update(TrainMetrics(images=50)) == AttackStepScheduler(
        1, errors=9, missed=4
    )


@pytest.mark.parametrize(
    ("images", "values", "has_adversary", "expected"),
    [
        (500, 784, True, 500),
        (50_000, 3072, True, 4000),
        (50_000, 3072, False, 8000),
        (12_000, 3072, True, 2000),
    ],
)
def test_round_size_follows_data(images, values, has_adversary, expected):
    assert choose_round_images(images, values, has_adversary) == expected


def test_only_attacking_clients_are_probed():
    overrides = {"method": "naivefat", "share_of": "clients", "adversarial_share": 0.25}
    probes = [plan for index in range(1, 30) for plan in make_plans(index, **overrides) if plan.probe_images]
    assert (len(probes), {plan.attack_steps for plan in probes}) == (29, {1})
