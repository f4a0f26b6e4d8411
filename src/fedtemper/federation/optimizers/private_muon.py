"""Muon for gradients that the clients whitened before they clipped them."""

import torch
from torch import Tensor

from fedtemper.federation.optimizers.adam import Adam
from fedtemper.federation.optimizers.muon import orthogonalize
from fedtemper.federation.private.layers import Layer
from fedtemper.federation.private.whitening import WHITENERS, unwhiten_step
from fedtemper.tensors import Tensors, select_by_prefix


class PrivateMuon:
    """Orthogonalises each layer's momentum in the whitened coordinates, and then leaves those.

    The round's whiteners come in `opt_state`. Parameters without one get Adam.

    Args:
        layers: The network's.
        head: The name of the last layer, which is not orthogonalised.
        decay: Weight decay of the matrices, at rate 1.
        dtype: Of the orthogonalisation.
        vector_rate: Adam's rate, as a fraction of the matrices'.
        head_rate: Likewise the last layer's.
    """

    def __init__(
        self,
        layers: list[Layer],
        head: str | None,
        *,
        decay: float = 0,
        dtype: torch.dtype = torch.float32,
        vector_rate: float = 0.016,
        head_rate: float = 0.2,
    ) -> None:
        self.layers, self.head, self.adam = layers, head, Adam()
        self.decay, self.dtype, self.vector_rate, self.head_rate = decay, dtype, vector_rate, head_rate

    def init(self, weights: Tensor) -> Tensors:
        return self.adam.init(weights)

    def update(
        self, weights: Tensor, gradient: Tensor, opt_state: Tensors, round_number: int
    ) -> tuple[Tensor, Tensors]:
        step, nesterov, new_state = self.adam.compute_step_and_momentum(gradient, opt_state, round_number)
        step *= self.vector_rate
        for layer in self.layers:
            if whitener := select_by_prefix(f"{WHITENERS}/{layer.name}", opt_state):
                self._step(layer, whitener, nesterov, step)
                layer.slices["weight"].view(step).add_(layer.slices["weight"].view(weights), alpha=self.decay)
        return step, new_state

    def _step(self, layer: Layer, whitener: Tensors, momentum: Tensor, step: Tensor) -> None:
        weight, bias = layer.slices["weight"], layer.slices.get("bias")
        matrix = weight.view_as_matrix(momentum)
        direction = torch.cat([matrix.flatten(1), *([bias.view(momentum)[:, None]] if bias else [])], 1)
        if layer.name != self.head:
            direction = orthogonalize(direction, self.dtype)
        length = len(direction) ** 0.5 * (self.head_rate if layer.name == self.head else 1)
        direction = direction * (length / direction.norm().clamp(min=1e-30))
        change = unwhiten_step(direction[:, : matrix[0].numel()].reshape(matrix.shape), whitener)
        weight.view_as_matrix(step).copy_(change)
        if bias:
            bias_step = direction[:, -1] * whitener["constant"] * whitener["gain"]
            bias.view(step).copy_(bias_step - change.sum(1) @ whitener["mean"])
