"""Rounds on toy clients, against softmax regression worked out in NumPy."""

import copy
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Federation, flatten_parameters, make_batch_norm_model, make_images, make_linear_model
from hypothesis import given
from hypothesis import strategies as st

from fedtemper import DivergedError
from fedtemper.config.recipes import METHODS
from fedtemper.federation.client import ClientData
from fedtemper.federation.trainer import Trainer
from fedtemper.models import tempernet

CLIENTS = [make_images([0, 0, 1, 0, 0, 0], 1), make_images([2, 1], 2)]
SHARES = [0.75, 0.25]
START = flatten_parameters(make_linear_model()).double().numpy()


def compute_gradient(weights, images):
    x = images.get_pixels().flatten(1).double().numpy()
    scores = np.exp(x @ weights[:192].reshape(3, 64).T + weights[192:])
    error = (scores / scores.sum(1, keepdims=True) - np.eye(3)[images.labels]) / len(x)
    return np.concatenate([(error.T @ x).ravel(), error.sum(0)])


def descend(start, images, extra=lambda weights: 0):
    """Three full-batch steps with momentum; also the mean raw gradient."""
    weights, velocity, raw = start, 0, []
    for _ in range(3):
        raw.append(compute_gradient(weights, images))
        velocity = 0.9 * velocity + raw[-1] + extra(weights)
        weights = weights - 0.01 * velocity
    return weights, np.mean(raw, 0)


def compute_mean(values, fractions=SHARES):
    return sum(fraction * value for fraction, value in zip(fractions, values, strict=True))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-6)


@pytest.mark.parametrize(
    ("settings", "extra"),
    [
        ({}, lambda weights: 0),
        ({"aggregator": "fedprox", "mu": 5}, lambda weights: 5 * (weights - START)),
        ({"weight_decay": 0.3}, lambda weights: 0.3 * weights),
        ({"norm_penalty": 0.3}, lambda weights: 0.3 * weights / np.linalg.norm(weights)),
    ],
)
def test_round_is_size_weighted_mean_of_local_sgd(settings, extra):
    result = Federation(make_linear_model(), CLIENTS, local_epochs=3, **settings).run()
    assert_close(result["parameters"], compute_mean([descend(START, images, extra)[0] for images in CLIENTS]))


def test_one_clients_round_is_plain_training():
    network, images = tempernet.build_small((1, 8, 8), 3), CLIENTS[0]
    federation = Federation(network, [images], local_epochs=4, weight_decay=0.01)
    federation.run()
    plain = copy.deepcopy(network)
    optimizer = torch.optim.SGD(plain.parameters(), 0.01, momentum=0.9, weight_decay=0.01)
    for _ in range(4):
        optimizer.zero_grad()
        F.cross_entropy(plain(images.get_pixels()), images.labels).backward()
        optimizer.step()
    torch.testing.assert_close(federation.model.network.state_dict(), plain.state_dict())


def test_fedprox_with_zero_mu_equals_fedavg():
    runs = [
        Federation(make_linear_model(), CLIENTS, rounds=2, batch_size=2, aggregator=a, mu=0).run()
        for a in ("fedavg", "fedprox")
    ]
    assert torch.equal(runs[0]["parameters"], runs[1]["parameters"])


def test_scaffold_corrects_by_running_means_of_raw_gradients():
    weights, variates = START, [0, 0]
    for _ in range(3):
        corrections = [compute_mean(variates) - local for local in variates]
        results = [
            descend(weights, images, lambda _, c=c: c) for images, c in zip(CLIENTS, corrections, strict=True)
        ]
        weights = compute_mean([w for w, _ in results])
        variates = [0.9 * local + 0.1 * raw for local, (_, raw) in zip(variates, results, strict=True)]
    result = Federation(make_linear_model(), CLIENTS, rounds=3, local_epochs=3, aggregator="scaffold").run()
    assert_close(result["parameters"], weights)
    assert_close(result["variate"], compute_mean(variates))


def test_scaffolds_variate_is_mean_over_all_of_very_unequal_sampled_clients():
    clients = [make_images([0] * 400, 1), make_images([1], 2), make_images([2, 1, 2], 3)]
    federation = Federation(
        make_linear_model(), clients, rounds=12, aggregator="scaffold", participation=0.6, batch_size=8
    )
    result = federation.run()
    assert result["parameters"].abs().max() < 2
    local = [state["variate"] for state in federation.engine.states]
    assert_close(result["variate"], compute_mean(local, [400 / 404, 1 / 404, 3 / 404]))


def test_server_momentum_and_adam_follow_their_formulas():
    first = START - compute_mean([descend(START, images)[0] for images in CLIENTS])
    middle = START - first
    second = middle - compute_mean([descend(middle, images)[0] for images in CLIENTS])
    result = Federation(
        make_linear_model(), CLIENTS, rounds=2, local_epochs=3, server_optimizer="momentum"
    ).run()
    assert_close(result["parameters"], middle - (0.7 * first + second))
    result = Federation(
        make_linear_model(), CLIENTS, local_epochs=3, server_optimizer="adam", server_rate=0.05
    ).run()
    np.testing.assert_allclose(result["parameters"], START - 0.05 / 5 * np.sign(first), atol=1e-4)


@given(st.lists(st.integers(0, 4), min_size=40, max_size=40))
def test_aggregated_gradient_is_pooled_one_for_any_partition(owners):
    everyone = make_images([n % 3 for n in range(40)])
    clients = [everyone.take(torch.tensor(owners) == owner) for owner in set(owners)]
    options = {"aggregator": "gradient", "server_rate": 5, "margin": 0, "attack_steps": 1}
    result = Federation(make_linear_model(), clients, method="helpers:FixedPerturbation", **options).run()
    shifted = everyone.from_store(0.95 * (everyone.store / 255), everyone.labels)
    assert_close(START - result["parameters"].numpy(), compute_gradient(START, shifted))


def test_under_temper_every_parameter_moves_by_more_than_decay():
    network = tempernet.build_small((1, 8, 8), 3)
    options = {"recipe": "temper", "server_optimizer": "muon", "attack_steps": 1, "rounds": 3}
    federation = Federation(network, CLIENTS, **options)
    federation.run()
    for before, after in zip(network.parameters(), federation.model.network.parameters(), strict=True):
        assert F.cosine_similarity(before.flatten(), after.flatten(), dim=0) < 1 - 1e-6


@pytest.mark.parametrize(
    ("method", "aggregator"), list(product(METHODS, ["gradient", "fedavg", "fedprox", "scaffold"]))
)
@pytest.mark.parametrize("synthesis", ["none", "pooled", "ensemble"])
def test_every_combination_learns(method, aggregator, synthesis):
    real = make_images([0, 1, 2] * 2)
    clients = [ClientData(real, None if synthesis == "none" else real), make_images([1], 5)]
    options = {
        "method": method,
        "aggregator": aggregator,
        "synthesis": synthesis,
        "attack_steps": 2,
        "epsilon": 0.01,
    }
    server = (
        {"server_optimizer": "adam", "server_rate": 0.01}
        if aggregator == "gradient"
        else {"learning_rate": 0.002}
    )
    federation = Federation(make_linear_model(), clients, rounds=20, local_epochs=2, **options, **server)
    federation.run()
    before, after = (
        F.cross_entropy(net(real.get_pixels()), real.labels)
        for net in (make_linear_model(), federation.model.network)
    )
    assert after < before


def test_ensemble_sends_size_weighted_mean_of_two_models():
    real, synthetic = CLIENTS
    clients = [ClientData(real, synthetic), synthetic]
    result = Federation(make_linear_model(), clients, local_epochs=3, synthesis="ensemble").run()
    on_real, on_synthetic = (descend(START, images)[0] for images in CLIENTS)
    assert_close(result["parameters"], 0.8 * compute_mean([on_real, on_synthetic]) + 0.2 * on_synthetic)


def test_batch_norm_statistics_are_averaged_and_counted_once_step():
    network = make_batch_norm_model()
    result = Federation(
        network, CLIENTS, method="pgd", attack_steps=5, epsilon=1e-7, batch_norm="batch"
    ).run()
    means = [network[0](images.get_pixels()).mean((0, 2, 3)).detach() for images in CLIENTS]
    assert_close(result["buffers/1.running_mean"], 0.1 * compute_mean(means))
    counter = result["buffers/1.num_batches_tracked"]
    assert (counter.dtype, counter.item()) == (torch.int64, 1)


@pytest.mark.parametrize("size", [1, 3, 9, 17])
def test_batch_norm_survives_tiny_client_and_last_batch_of_one(size):
    federation = Federation(
        make_batch_norm_model(), [make_images([0] * size)], batch_size=8, batch_norm="batch"
    )
    result = federation.run()
    assert result["parameters"].isfinite().all()
    assert not torch.equal(result["parameters"], federation.start.broadcast["parameters"])


def test_workers_do_not_change_weights():
    clients = [make_images([n % 3] * (n + 2), n) for n in range(11)]
    options = {"recipe": "gear", "attack_steps": 2, "rounds": 2, "augment": "shift"}
    one, three = (Federation(make_linear_model(), clients, workers=n, **options).run() for n in (1, 3))
    assert torch.equal(one["parameters"], three["parameters"])


def test_divergence_is_raised_before_bad_state_is_yielded():
    with pytest.raises(DivergedError, match=r"round 1.*--learning-rate"):
        Federation(make_linear_model(), CLIENTS, learning_rate=1e30, local_epochs=3).run()


@pytest.mark.parametrize(
    ("real", "synthetic", "batch", "steps", "expected"),
    [
        (130, 0, 128, 5, [128] * 5),
        (10, 0, 128, 3, [10] * 3),
        (100, 0, 4, 2, [16] * 2),  # 32 images stand behind an update
        (40, 400, 32, 3, [32] * 6),  # each of the ensemble's two copies
    ],
)
def test_local_steps_are_that_many_full_batches(monkeypatch, real, synthetic, batch, steps, expected):
    sizes, real_gradient = [], Trainer.compute_gradient
    monkeypatch.setattr(Trainer, "compute_gradient", lambda *a: sizes.append(len(a[2])) or real_gradient(*a))
    client = ClientData(make_images([0] * real), make_images([1] * synthetic) if synthetic else None)
    Federation(make_linear_model(), [client], local_steps=steps, batch_size=batch, synthesis="ensemble").run()
    assert sizes == expected
