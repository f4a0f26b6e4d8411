import pytest
import torch
import torch.nn.functional as F
from helpers import make_images, make_linear_model
from hypothesis import given
from hypothesis import strategies as st

from fedtemper.attacks.ascent import ascend
from fedtemper.attacks.objectives import compute_kl_divergence
from fedtemper.attacks.standard import STANDARD_ATTACKS
from fedtemper.attacks.threat import ThreatModel
from fedtemper.seeding import create_generator


@given(st.sampled_from(list(STANDARD_ATTACKS)), st.floats(0, 0.5), st.integers(0, 99))
def test_attack_stays_in_ball_and_pixel_range(name, epsilon, seed):
    images = make_images([0, 1, 2, 0], seed)
    model = make_linear_model()
    attacked = STANDARD_ATTACKS[name](
        model, images.get_pixels(), images.labels, ThreatModel(epsilon), create_generator(seed)
    )
    assert (attacked - images.get_pixels()).abs().max() <= epsilon + 1e-6
    assert 0 <= attacked.min() <= attacked.max() <= 1
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("name", STANDARD_ATTACKS)
def test_robust_mask_of_linear_model_is_exact(name):
    model = make_linear_model(classes=2)
    images = 0.2 + 0.6 * torch.rand(200, 1, 8, 8, generator=create_generator(0))
    logits = model(images).detach()
    reach = 0.03 * (model[1].weight[0] - model[1].weight[1]).abs().sum()
    expected = (logits[:, 0] - logits[:, 1]).abs() > reach
    assert 20 < expected.sum() < 180
    assert torch.equal(
        STANDARD_ATTACKS[name].compute_robust_mask(
            model, images, logits.argmax(1), ThreatModel(0.03), create_generator(1)
        ),
        expected,
    )


def test_misclassified_iterate_clears_robust_mask():
    def wrong_only_midway(images):
        distance = (images.flatten(1).mean(1) - 0.55).abs()
        return torch.stack([distance - 0.01, torch.zeros_like(distance)], 1)

    images, labels = torch.full((1, 1, 8, 8), 0.5), torch.tensor([0])
    assert (
        STANDARD_ATTACKS["fgsm"]
        .compute_robust_mask(wrong_only_midway, images, labels, ThreatModel(0.1), create_generator(0))
        .all()
    )
    assert (
        not STANDARD_ATTACKS["bim"]
        .compute_robust_mask(wrong_only_midway, images, labels, ThreatModel(0.1), create_generator(0))
        .any()
    )


def test_prediction_attack_moves_from_flat_start():
    def coarse(images):
        return images.bfloat16().float().flatten(1)[:, :2]

    images = torch.full((1, 1, 8, 8), 0.75)
    offset = torch.full_like(images, 1e-4)
    options = {"epsilon": 0.1, "step_size": 0.025, "steps": 1, "offset": offset, "flat_start": True}
    assert (ascend(coarse, compute_kl_divergence, images, coarse(images), **options) - images).min() > 0.02


def test_reference_model_confirms_misclassification():
    def wrong_from(brightness):
        return lambda images: F.pad(brightness - images.flatten(1).mean(1, keepdim=True), (0, 1))

    images, labels = torch.tensor([0.5, 0.56]).view(2, 1, 1, 1).repeat(1, 1, 8, 8), torch.tensor([0, 0])
    robust_mask = STANDARD_ATTACKS["bim"].compute_robust_mask(
        wrong_from(0.62), images, labels, ThreatModel(0.1), create_generator(0), approximate=wrong_from(0.52)
    )
    assert robust_mask.tolist() == [True, False]
