"""Whitened Muon against the description in docs/methods.md, worked out in NumPy."""

import numpy as np
import pytest
import torch
from helpers import Federation, make_images
from scipy.linalg import fractional_matrix_power
from torch import nn

ROUNDS, RATE, DECAY = 9, 0.25, 0.1


def run_newton_schulz(matrix):
    """The iteration acts on each singular value alone."""
    left, values, correct = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ correct


def compute_inverse_fourth_root(covariance):
    damped = covariance / covariance.diagonal().mean() + 0.1 * np.eye(len(covariance))
    return fractional_matrix_power(damped, -0.25).real


def compute_expected_weights(start, gradients, is_head):
    weights = start.reshape(len(start), -1) if start.ndim > 1 else start
    row_norm = np.linalg.norm(weights) / np.sqrt(2 * len(weights))
    mean = square = covariance = 0
    for t, gradient in enumerate((g.reshape(weights.shape) for g in gradients), 1):
        mean = 0.8 * mean + 0.2 * gradient
        square = 0.95 * square + 0.05 * gradient**2
        if weights.ndim == 1:
            step = 0.016 * mean / (1 - 0.8**t) / (np.sqrt(square / (1 - 0.95**t)) + 1e-8)
        else:
            covariance = 0.9 * covariance + gradient.T @ gradient
            if t <= 4 or t % 4 == 0:
                root = compute_inverse_fourth_root(covariance)
            direction = (0.2 * gradient + 0.8 * mean) @ root
            if not is_head:
                direction = run_newton_schulz(direction) @ root
            direction *= np.sqrt(len(direction)) / np.linalg.norm(direction)
            step = (
                0.0064 * np.sqrt(weights.shape[1]) * direction
                if is_head
                else row_norm * direction + DECAY * weights
            )
        weights = weights - RATE * min(1, t / 5) * (1 - 0.97 * (t - 1) / ROUNDS) * step
    return weights.reshape(start.shape)


@pytest.mark.parametrize("channels", [5, 40])  # fewer and more rows than columns
def test_whitened_muon_matches_reference_formulas(channels):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(1, 3, 4),
        nn.Tanh(),
        nn.Conv2d(3, channels, 3, 3),
        nn.Flatten(),
        nn.Linear(channels, 3),
    ]
    network, images = nn.Sequential(*layers), make_images([0, 1, 2] * 30)
    options = {
        "aggregator": "gradient",
        "server_optimizer": "muon",
        "server_rate": RATE,
        "server_decay": DECAY,
    }
    federation = Federation(network, [images], rounds=ROUNDS, **options)
    federation.run()

    model, gradients = federation.model, []
    for state in [federation.start, *federation.states[:-1]]:
        model.flat.load(state.broadcast)
        loss = nn.functional.cross_entropy(model.network(images.get_pixels()), images.labels)
        gradients.append([g.double().numpy() for g in torch.autograd.grad(loss, model.network.parameters())])
    model.flat.load(federation.states[-1].broadcast)
    for n, ((name, start), end) in enumerate(
        zip(network.named_parameters(), model.network.parameters(), strict=True)
    ):
        expected = compute_expected_weights(
            start.detach().double().numpy(), [g[n] for g in gradients], name == "4.weight"
        )
        np.testing.assert_allclose(end.detach(), expected, atol=2e-4, err_msg=name)
