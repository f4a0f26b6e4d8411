"""On a GPU where there is one, and otherwise in Triton's interpreter, which has no bfloat16."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedtemper.models import fusion
from fedtemper.models.classic import build_cnn

pooled_convolution = pytest.importorskip("fedtemper.models.pooled_kernels").run_pooled_convolution

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16


def compute_outputs_and_gradients(forward, network, images):
    images = images.clone().requires_grad_()
    with torch.autocast(images.device.type, DTYPE, enabled=images.dtype != torch.float64):
        outputs = forward(images)
    upstream = torch.randint(-2, 3, outputs.shape, generator=torch.Generator().manual_seed(0))
    outputs.backward(upstream.to(outputs))
    return [outputs, images.grad, *(parameter.grad for parameter in network.parameters())]


def is_near(actual, true, tolerance):
    return (actual.cpu() - true).norm() <= tolerance * true.norm()


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("channels", "sides", "kernel", "padding"),
    [(3, (30, 30), 3, 0), (1, (9, 12), 3, 1), (4, (7, 6), 2, 0), (128, (14, 14), 3, 0), (8, (7, 5), 3, 1)],
)
def test_pooled_convolution_matches_torch(channels, sides, kernel, padding, trains):
    """On small whole numbers, which are exact in any precision and tie often."""
    torch.manual_seed(0)
    exact = nn.Conv2d(channels, 128, kernel, padding=padding)
    for parameter in exact.parameters():
        parameter.data = torch.randint(-1, 2, parameter.shape).double()
    images = torch.randint(-1, 2, (3, channels, *sides)).double()
    layer = copy.deepcopy(exact).to(DEVICE, torch.float32)

    true = compute_outputs_and_gradients(lambda x: F.max_pool2d(exact(x), 2).relu(), exact, images)
    actual = compute_outputs_and_gradients(
        lambda x: pooled_convolution(layer, x, trains=trains), layer, images.to(layer.weight)
    )
    assert torch.equal(actual[0].cpu().double(), true[0])
    assert is_near(actual[1], true[1], 0.005)
    for gradient, true_gradient in zip(actual[2:], true[2:], strict=True):
        assert is_near(gradient, true_gradient, 0.005) if trains else gradient is None


def test_pooled_convolution_propagates_nan():
    images = torch.zeros(1, 1, 4, 4, device=DEVICE)
    images[0, 0, 0, 0] = torch.nan
    with torch.autocast(DEVICE.type, DTYPE):
        assert pooled_convolution(nn.Conv2d(1, 16, 3).to(DEVICE), images, trains=False).isnan().all()


def test_cnn_with_kernels_matches_torch():
    torch.manual_seed(0)
    exact, images = build_cnn((3, 32, 32), 10).double(), torch.rand(4, 3, 32, 32).double()
    network = copy.deepcopy(exact).to(DEVICE, torch.float32)
    fused = fusion.with_gpu_kernels(network, DEVICE, trains=True)
    assert fused is not network
    actual = compute_outputs_and_gradients(fused, network, images.to(DEVICE, torch.float32))
    outputs, *gradients = compute_outputs_and_gradients(exact, exact, images)
    assert is_near(actual[0], outputs, 0.02)
    # Rounding changes a few of the winners.
    assert all(is_near(*pair, 0.25) for pair in zip(actual[1:], gradients, strict=True))


def test_missing_compiler_falls_back_to_torch(monkeypatch):
    def fail(*_arguments, **_keywords):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(fusion, "_with_triton", fail)
    monkeypatch.setattr(fusion, "_can_run_triton", fusion._can_run_triton.__wrapped__)
    network = build_cnn((3, 32, 32), 10)
    assert fusion.with_gpu_kernels(network, DEVICE, trains=True) is network
