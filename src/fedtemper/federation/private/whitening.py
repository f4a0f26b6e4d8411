"""Whiteners for the layers' inputs, from synthetic images alone, so that they cost no privacy.

Unwhitened, a few strong directions use up each image's clipping norm, and the noise drowns all the others.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtemper.config.image_format import ImageFormat
from fedtemper.federation.private.clipping import VECTOR_SCALE
from fedtemper.federation.private.layers import Layer, list_layers, record_calls
from fedtemper.federation.trainer import Trainer
from fedtemper.seeding import create_generator
from fedtemper.tensors import Tensors, add_key_prefix, normalize_covariance, select_by_prefix

WHITENERS = "whiteners"  # their section of what is sent to the clients
_PROBE_VALUES, _MIN_PROBES, _MAX_PROBES, _MAX_ROWS = 600_000, 16, 192, 6000
_MAX_JOINT_WIDTH, _MAX_CHANNEL_COUNT = 300, 2048  # wider ones are factored, and then only scaled
_JOINT_DAMPING, _FACTOR_DAMPING = 0.03, 0.1  # of the mean eigenvalue
_SPREAD, _HEAD_BOOST = 0.5, 1.5


@dataclass(frozen=True)
class Whitening:
    """For a layer: (inputs - mean) times the roots, with `constant` for the bias's 1, all times `gain`."""

    model: Trainer
    format: ImageFormat

    def __call__(self, weights: Tensors, round_number: int) -> Tensors:
        model = self.model
        model.flat.load(weights)
        model.network.eval()
        layers = [layer for layer in list_layers(model.flat) if layer.is_affine]
        probes = generate_pink_noise(self.format, create_generator(model.config.seed, "probes", round_number))
        with torch.no_grad():
            with record_calls(layers) as calls:
                model.compute_logits(probes.to(model.device))
            whiteners: Tensors = {}
            for layer in (layer for layer in layers if calls[layer.name]):
                inputs = calls[layer.name][0].arguments[0].float()
                whiteners |= add_key_prefix(
                    layer.name, _fit_whitener(layer, inputs, layer.name == model.profile.head)
                )
        return add_key_prefix(WHITENERS, whiteners)


def generate_pink_noise(image_format: ImageFormat, rng: torch.Generator) -> Tensor:
    """Return synthetic images with the power spectrum and channel correlation of photographs."""
    channels, height, width = image_format.shape
    count = max(_MIN_PROBES, min(_MAX_PROBES, _PROBE_VALUES // (channels * height * width)))
    size = (height + height // 2, width + width // 2)  # cropped, so that opposite edges do not match
    white = torch.randn(count, 1, *size, generator=rng) + 0.35 * torch.randn(
        count, channels, *size, generator=rng
    )
    frequency = torch.fft.fftfreq(size[0])[:, None].hypot(torch.fft.rfftfreq(size[1]))
    spectrum = torch.fft.rfft2(white) / frequency.clamp(min=1 / max(height, width)) ** 1.4
    images = torch.fft.irfft2(spectrum, size)[..., :height, :width]
    return (0.47 + 0.25 * images / images.std()).clamp(0, 1)


def check_whiteners(layers: list[Layer], whiteners: Tensors) -> None:
    """Raise ValueError for a whitener of the wrong shape, which could broadcast one image into many."""
    allowed: dict[str, tuple[int, ...]] = {}
    for layer in (layer for layer in layers if layer.is_affine):
        shape = layer.slices["weight"].shape
        channels, positions = shape[1], shape[2:].numel()
        shapes: dict[str, tuple[int, ...]] = {
            "mean": (channels,),
            "channels": (channels,) * 2,
            "positions": (positions,) * 2,
        }
        shapes |= {"joint": (channels * positions,) * 2, "constant": (), "gain": ()}
        allowed |= {f"{layer.name}/{name}": size for name, size in shapes.items()}
    if any(tuple(tensor.shape) != allowed.get(name) for name, tensor in whiteners.items()):
        raise ValueError("The whiteners do not fit the network.")


def unwhiten_step(step: Tensor, whitener: Tensors) -> Tensor:
    """Map `step`, shaped (outputs, positions, channels), from whitened coordinates to those
    of the weights.
    """
    if "joint" in whitener:
        step = (step.flatten(1) @ whitener["joint"]).view(step.shape)
    if "positions" in whitener:
        step = whitener["positions"] @ step
    return (step @ whitener["channels"] if "channels" in whitener else step) * whitener["gain"]


def whiten_gradient(gradient: Tensor, layers: list[Layer], whiteners: Tensors) -> None:
    """Map one image's flat `gradient` to whitened coordinates, in place."""
    for layer in layers:
        if not (whitener := select_by_prefix(layer.name, whiteners)):
            for parameter_slice in layer.slices.values():
                parameter_slice.view(gradient).mul_(VECTOR_SCALE if whiteners else 1)
            continue
        matrix = layer.slices["weight"].view_as_matrix(gradient)
        if "bias" in layer.slices:
            bias = layer.slices["bias"].view(gradient)
            matrix -= bias[:, None, None] * whitener["mean"]
            bias *= whitener["constant"] * whitener["gain"]
        matrix.copy_(unwhiten_step(matrix, whitener))  # the roots are symmetric


def _fit_whitener(layer: Layer, inputs: Tensor, is_head: bool) -> Tensors:
    """Return the mean, inverse covariance roots and gain that whiten the `inputs` of `layer`."""
    shape = layer.slices["weight"].shape
    channels, positions = shape[1], shape[2:].numel()
    location_count = layer.to_input_rows(inputs[:1], {}).shape[1]
    inputs = inputs[: max(2, _MAX_ROWS // location_count)]
    rows = layer.to_input_rows(inputs, {}).reshape(-1, positions, channels)
    whitener = {"mean": rows.mean((0, 1))} if "bias" in layer.slices else {}
    rows = rows - whitener.get("mean", 0)
    if positions * channels <= _MAX_JOINT_WIDTH or (positions == 1 and channels <= _MAX_CHANNEL_COUNT):
        whitener["joint"] = _compute_inverse_root(rows.flatten(1), _JOINT_DAMPING)
    elif channels <= _MAX_CHANNEL_COUNT:
        whitener["channels"] = _compute_inverse_root(rows[:, positions // 2], _FACTOR_DAMPING)
        whitener["positions"] = _compute_inverse_root(
            (rows[:1000] @ whitener["channels"]).mT.flatten(0, 1), _FACTOR_DAMPING
        )
    spread = (
        layer.to_input_rows(inputs[: max(2, 500 // location_count)], whitener)
        .square()
        .mean()
        .sqrt()
        .clamp(min=1e-6)
    )
    return whitener | {"constant": spread, "gain": _SPREAD * (_HEAD_BOOST if is_head else 1) / spread}


def _compute_inverse_root(samples: Tensor, damping: float) -> Tensor:
    covariance = (samples.T @ samples).nan_to_num()
    values, vectors = torch.linalg.eigh(normalize_covariance(covariance))
    return (vectors * (values.clamp(min=0) + damping) ** -0.5) @ vectors.T
