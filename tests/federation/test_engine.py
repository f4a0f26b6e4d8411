"""The fast engine, with its small passes, memory order, threads and bfloat16, against a plain loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Federation, flatten_parameters, make_images

from fedtemper.models import classic, profile
from fedtemper.workers import choose_workers

EPSILON, STEPS = 0.05, 4
CLIENTS = [
    make_images([0] * 30 + [1] * 10, 1),
    make_images([2] * 45 + [1] * 5, 2),
    make_images([0, 2] * 9, 3),
]


def train_reference(start, client):
    network, x, y = copy.deepcopy(start), client.get_pixels().contiguous(), client.labels
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9)
    counts = y.bincount(minlength=3)
    margins = 0.5 * (counts[counts > 0].min() / counts.clamp(min=1)) ** 0.25
    for _ in range(2):
        attacked = x.clone()
        for _ in range(STEPS):
            (gradient,) = torch.autograd.grad(
                F.cross_entropy(network(attacked.requires_grad_()), y), attacked
            )
            attacked = (attacked.detach() + EPSILON / 2 * gradient.sign()).clamp(x - EPSILON, x + EPSILON)
            attacked = attacked.clamp(0, 1)
        optimizer.zero_grad()
        F.cross_entropy(network(attacked) - F.one_hot(y, 3) * margins, y).backward()
        optimizer.step()
    return flatten_parameters(network) - flatten_parameters(start)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 0.002), ("bfloat16", 0.1)])
@pytest.mark.parametrize("workers", [1, 3])
def test_adversarial_round_agrees_with_plain_float32_loop(precision, tolerance, workers, monkeypatch):
    monkeypatch.setattr(profile.ModelProfile, "choose_pass_size", lambda *_: 16)
    torch.manual_seed(0)
    start = classic.build_cnn((1, 8, 8), 3)
    expected = sum(len(client) / 108 * train_reference(start, client) for client in CLIENTS)
    options = {
        "method": "helpers:NoRandomStart",
        "epsilon": EPSILON,
        "attack_steps": STEPS,
        "local_epochs": 2,
    }
    federation = Federation(start, CLIENTS, precision=precision, workers=workers, **options)
    federation.run()
    change = torch.cat(
        [p.detach().flatten() for p in federation.model.network.parameters()]
    ) - flatten_parameters(start)
    assert (change - expected).norm() < tolerance * expected.norm()


def test_users_attack_can_take_second_derivatives_of_papers_network():
    torch.manual_seed(0)
    start = classic.build_cnn((1, 8, 8), 3)
    changes = []
    for precision in ("float32", "bfloat16"):
        federation = Federation(start, CLIENTS, method="helpers:SecondOrder", precision=precision)
        before = federation.model.flat.parameters.clone()
        federation.run()
        changes.append(federation.model.flat.parameters - before)
    assert (changes[1] - changes[0]).norm() < 0.1 * changes[0].norm()


@pytest.mark.parametrize(
    ("costs", "cores", "workers"),
    [
        ([1] * 5, 1, 1),
        ([1] * 4, 2, 2),
        ([1] * 5, 2, 3),
        ([20, 1, 1], 2, 1),
        ([1] * 100, 2, 2),
        ([1] * 4, 16, 4),
    ],
)
def test_choose_workers_oversubscribes_only_to_fill_idle_cores(costs, cores, workers):
    assert choose_workers(costs, cores) == workers
