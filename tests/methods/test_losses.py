"""Each loss against the papers' formulas, worked out in plain Python."""

from math import exp, log

import pytest
import torch
from helpers import make_images, make_linear_model, make_method

from fedtemper.config.recipes import METHODS
from fedtemper.methods.base import Batch
from fedtemper.methods.margin import compute_margins
from fedtemper.seeding import create_generator

CLEAN, ATTACKED, COUNTS = [0.5, 0.1, -0.2], [0.1, 0.3, 0.0], [16.0, 1.0, 0.0]


def softmax(logits):
    return [exp(z) / sum(map(exp, logits)) for z in logits]


P, Q = softmax(CLEAN), softmax(ATTACKED)
KL = sum(p * log(p / q) for p, q in zip(P, Q, strict=True))


def make_batch(images, labels, noise=None, steps=0):
    epsilon = torch.tensor(0.1)
    return Batch(images, labels, noise, torch.tensor(COUNTS), epsilon, epsilon / 4, steps)


def compute_loss(name, clean, attacked):
    method = make_method(name)
    return method.loss(lambda logits: logits, make_batch(clean, torch.tensor([0]), 0 * clean), attacked)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pgd", -log(Q[0])),
        ("temper", -log(softmax([0.1 - 0.25, 0.3, 0])[0])),
        ("gear", -log(softmax([1 - 2.5, 3, 0])[0])),
        ("calfat", -log(softmax([1 + log(16), 3, 0])[0])),
        ("trades", -log(P[0]) + 6 * KL),
        ("mart", -log(Q[0]) - log(1 - Q[1]) + 5 * KL * (1 - P[0])),
    ],
)
def test_loss_has_papers_value(name, expected):
    assert compute_loss(name, torch.tensor([CLEAN]), torch.tensor([ATTACKED])).item() == pytest.approx(
        expected, 1e-5
    )


def test_absent_class_leaves_margins_finite_and_above_zero():
    assert compute_margins(torch.tensor([256.0, 16, 0, 1]), 0.5).tolist() == [0.125, 0.25, 0.5, 0.5]
    assert compute_margins(torch.tensor([0.0, 81]), 0.5).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("name", METHODS)
def test_saturated_softmax_gives_finite_loss_and_gradient(name):
    clean = torch.tensor([[1e4, -1e4, 0]], requires_grad=True)
    attacked = torch.tensor([[-1e4, 1e4, 0]], requires_grad=True)
    loss = compute_loss(name, clean, attacked)
    gradients = torch.autograd.grad(loss, (clean, attacked), materialize_grads=True)
    assert all(value.isfinite().all() for value in (loss, *gradients))


@pytest.mark.parametrize("name", METHODS)
def test_training_attacks_use_ball_and_stay_in_it(name):
    method, images = make_method(name), make_images([0, 1, 2, 0])
    noise = method.draw_noise(images.get_pixels(), create_generator(0))
    attacked = method.attack(
        make_linear_model(), make_batch(images.get_pixels(), images.labels, noise, steps=10)
    )
    moved = (attacked - images.get_pixels()).abs().flatten(1).amax(1)
    assert moved.tolist() == pytest.approx([0.1, 0.1, 0, 0] if name == "naivefat" else [0.1] * 4, abs=1e-6)


def test_gear_computes_clean_prediction_once_and_ignores_label():
    method, images, model, calls = make_method("gear"), make_images([0, 1]), make_linear_model(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    noise = method.draw_noise(images.get_pixels(), create_generator(0))
    attacked = method.attack(model, make_batch(images.get_pixels(), images.labels, noise, steps=10))
    assert len(calls) == 11
    assert torch.equal(
        attacked, method.attack(model, make_batch(images.get_pixels(), images.labels + 1, noise, 10))
    )


def test_smoothing_draws_two_opposite_noises_to_their_mean_prediction():
    noise = [1.0, -2.0, 0.5]
    copies = [softmax([z + sign * 0.25 * n for z, n in zip(CLEAN, noise, strict=True)]) for sign in (1, -1)]
    mean = [(first + second) / 2 for first, second in zip(*copies, strict=True)]
    losses = [
        -log(copy[0]) + 6 * sum(m * log(m / p) for m, p in zip(mean, copy, strict=True)) for copy in copies
    ]
    batch = make_batch(torch.tensor([CLEAN]), torch.tensor([0]), torch.tensor([noise]))
    loss = make_method("smoothing").loss(lambda logits: logits, batch, batch.images)
    assert float(loss) == pytest.approx(sum(losses) / 2, rel=1e-5)
