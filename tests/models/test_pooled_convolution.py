import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedtemper.models.classic import build_cnn
from fedtemper.models.fusion import fuse_for_input_gradients


def compute_outputs_and_gradient(model, images):
    images = images.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        outputs = model(images).float()
    outputs.backward(torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)))
    return outputs, images.grad


def assert_matches_torch(network, images, *, is_fused):
    outputs, gradient = compute_outputs_and_gradient(fuse_for_input_gradients(network), images)
    assert (next(network.parameters()).grad is None) == is_fused
    true_outputs, true_gradient = compute_outputs_and_gradient(network, images)
    assert torch.equal(outputs, true_outputs)
    assert (gradient - true_gradient).norm() <= 0.01 * true_gradient.norm()


def make_block(channels=2, kernel=3, pooling=None, **options):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(channels, 128, kernel, **options), pooling or nn.MaxPool2d(2), nn.ReLU())


def list_pairs(min, max_count):
    return st.tuples(st.integers(min, max_count), st.integers(min, max_count))


@given(
    count=st.integers(1, 3),
    channels=st.sampled_from([1, 3, 5, 16]),
    sides=list_pairs(6, 11),
    kernel=list_pairs(1, 5),
    padding=list_pairs(0, 2),
    order=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_fused_gradient_matches_torch(count, channels, sides, kernel, padding, order):
    network = make_block(channels, kernel, padding=padding).to(memory_format=order)
    images = torch.randn(count, channels, *sides).to(memory_format=order)
    assert_matches_torch(network, images, is_fused=True)


@pytest.mark.parametrize("side", [8, 32, 65])
def test_fused_cnn_counts_tie_once(side):
    torch.manual_seed(0)
    images = torch.rand(2, 3, side, side)
    images[:, :, : side // 2] = 1
    assert_matches_torch(build_cnn((3, side, side), 10), images, is_fused=side <= 64)


def test_fused_block_tracks_weight_changes():
    network = make_block(channels=8)
    fused, images = fuse_for_input_gradients(network), torch.rand(2, 8, 6, 6)
    assert compute_outputs_and_gradient(fused, images)[1].any()
    nn.init.constant_(network[0].bias, -100)
    assert not compute_outputs_and_gradient(fused, images)[1].any()


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2},
        {"padding": "same"},
        {"padding": 1, "padding_mode": "reflect"},
        {"pooling": nn.MaxPool2d(3)},
        {"pooling": nn.MaxPool2d(2, stride=1)},
        {"pooling": nn.MaxPool2d(2, ceil_mode=True)},
        {"pooling": nn.AvgPool2d(2)},
    ],
)
def test_other_layers_are_not_fused(options):
    assert_matches_torch(make_block(**options), torch.randn(2, 2, 11, 11), is_fused=False)


@pytest.mark.parametrize("hooked", ["", "0", "1"])
def test_hooks_disable_fusion(hooked):
    network = make_block()
    network.get_submodule(hooked).register_forward_pre_hook(lambda _, inputs: 1 - 2 * inputs[0])
    assert_matches_torch(network, torch.randn(2, 2, 8, 8), is_fused=False)
