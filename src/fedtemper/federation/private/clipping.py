"""The sum of clipped per-sample gradients, from one backward pass.

Norms and sums are always in float32, since rounding must not carry an image past its bound.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtemper.federation.private.layers import Layer, LayerCall, record_calls
from fedtemper.models.flat import ParameterSlice
from fedtemper.tensors import Tensors, select_by_prefix

CLIPPING_NORM = 1.0
_ROUNDING = 1e-6  # of a sum of products, relative to the sum of their sizes
VECTOR_SCALE = 0.1  # beside whitened layers, so that gains and the like take little of the norm


@dataclass(frozen=True)
class _DenseGradients:
    """The per-sample gradients of one parameter, in the shape of `target`."""

    target: Callable[[Tensor], Tensor]  # a view of the vector of parameters
    gradients: Tensor

    def compute_squared_norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.gradients.reshape(len(self.gradients), -1), dim=1).square()

    def add_to(self, total: Tensor, finite_rows: Tensor | slice, factors: Tensor) -> None:
        target = self.target(total)
        target += (factors @ self.gradients[finite_rows].reshape(len(factors), target.numel())).view(
            target.shape
        )


@dataclass(frozen=True)
class _FactoredGradients:
    """Per-sample gradients as a product of inputs and output gradients, for ghost clipping."""

    parameter_slice: ParameterSlice
    inputs: Tensor
    outputs: Tensor

    def compute_squared_norms(self) -> Tensor:
        products = (self.inputs @ self.inputs.mT) * (self.outputs @ self.outputs.mT)
        return products.sum((1, 2)).clamp(min=0) + _ROUNDING * products.abs().sum((1, 2))

    def add_to(self, total: Tensor, finite_rows: Tensor | slice, factors: Tensor) -> None:
        target, outputs = (
            self.parameter_slice.view_as_matrix(total),
            self.outputs[finite_rows] * factors[:, None, None],
        )
        target += (outputs.flatten(0, 1).T @ self.inputs[finite_rows].flatten(0, 1)).view(target.shape)


def add_clipped_gradients(
    total: Tensor,
    layers: list[Layer],
    loss: Callable[[], Tensor],
    whiteners: Tensors,
    clipping_norm: float = CLIPPING_NORM,
) -> None:
    """Add each image's clipped gradient to `total`. One that is not finite adds nothing.

    Args:
        total: Laid out as the parameters are.
        layers: All that have trainable parameters.
        loss: Runs the network, and returns the loss summed over the images.
        whiteners: By layer. The gradients are in their coordinates.
        clipping_norm: The most that one image can add.
    """
    with record_calls(layers) as calls:
        summed = loss()
    used = [(layer, call) for layer in layers for call in calls[layer.name] if call.output]
    at_outputs = torch.autograd.grad(summed, [call.output for _, call in used], allow_unused=True)
    uses: dict[str, list[tuple[LayerCall, Tensor]]] = {}
    for (layer, call), gradient in zip(used, at_outputs, strict=True):
        if gradient is not None:
            uses.setdefault(layer.name, []).append((call, gradient))

    parts: list[_DenseGradients | _FactoredGradients] = []
    for layer in layers:
        if layer.name in uses and layer.is_affine:
            parts += _compute_affine_gradients(
                layer, uses[layer.name], select_by_prefix(layer.name, whiteners)
            )
        elif layer.name in uses:
            parts += _compute_generic_gradients(layer, uses[layer.name], VECTOR_SCALE if whiteners else 1)
    norms = torch.stack([part.compute_squared_norms() for part in parts]).sum(0).sqrt()
    finite_rows = slice(None) if norms.isfinite().all() else norms.isfinite()
    factors = (clipping_norm / norms[finite_rows]).clamp(max=1)
    for part in parts:
        part.add_to(total, finite_rows, factors)


def _compute_affine_gradients(
    layer: Layer, uses: list[tuple[LayerCall, Tensor]], whitener: Tensors
) -> list[_DenseGradients | _FactoredGradients]:
    """Return the per-sample gradients of a linear or convolutional `layer`, in the cheaper representation."""

    def concatenate(pieces: list[Tensor]) -> Tensor:
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)

    inputs = concatenate(
        [layer.to_input_rows(call.arguments[0].to(gradient.dtype), whitener) for call, gradient in uses]
    )
    outputs = concatenate([layer.to_output_rows(gradient) for _, gradient in uses]) * whitener.get("gain", 1)
    weight, (indices, width), count = layer.slices["weight"], inputs.shape[1:], outputs.shape[2]
    parts: list[_DenseGradients | _FactoredGradients] = []
    if indices * (width + count) < width * count / 2:
        parts.append(_FactoredGradients(weight, inputs.float(), outputs.float()))
    else:
        parts.append(_DenseGradients(weight.view_as_matrix, (outputs.mT @ inputs).float()))
    if "bias" in layer.slices:
        parts.append(
            _DenseGradients(layer.slices["bias"].view, outputs.sum(1).float() * whitener.get("constant", 1))
        )
    return parts


def _compute_generic_gradients(
    layer: Layer, uses: list[tuple[LayerCall, Tensor]], scale: float
) -> list[_DenseGradients]:
    """Return the per-sample gradients of any `layer`, by running it again under `vmap`."""
    parameters = {name: layer.module.get_parameter(name).detach() for name in layer.slices}

    def compute_gradients(call: LayerCall, at_output: Tensor) -> Tensors:
        def compute_product(weights: Tensors, image: Tensor, direction: Tensor) -> Tensor:
            arguments = (image[None].float(), *call.arguments[1:])
            return (
                torch.func.functional_call(layer.module, weights, arguments, call.keywords)[0] * direction
            ).sum()

        return torch.vmap(torch.func.grad(compute_product), (None, 0, 0))(
            parameters, call.arguments[0], at_output.float()
        )

    with torch.no_grad():
        each_use = [compute_gradients(*use) for use in uses]
    return [
        _DenseGradients(parameter_slice.view, scale * torch.stack([use[name] for use in each_use]).sum(0))
        for name, parameter_slice in layer.slices.items()
    ]
