"""Muon on whitened inputs: the step that makes 150 gradients enough.

A layer's inputs are strongly correlated, between channels and between neighbouring pixels, and so are the
columns of its gradient. That correlation is measured on past gradients, as Shampoo does, and divided out
before and after the orthogonalisation of Muon (Jordan et al., 2024).
"""

import torch
from torch import Tensor

from fedtemper.federation.optimizers.adam import Adam
from fedtemper.models.flat import ParameterSlice
from fedtemper.tensors import Tensors, add_key_prefix, normalize_covariance, select_by_prefix

_COVARIANCE_BETA = 0.9
_POWER = 0.25
_DAMPING = 0.1  # of the mean eigenvalue
_MAX_JOINT_WIDTH, _MAX_WHITENED_WIDTH = 1200, 3072
_REFRESH_ROUNDS = 4
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_KAIMING_ROW_NORM = 2**0.5
_MIN_NORM = 1e-15  # below it the squares underflow, and a norm may come out far too small


class WhitenedMuon:
    """Whitened Muon for the matrices, whitening alone for the last layer, and Adam for the vectors.

    Args:
        slices: Where each parameter lies in the vector.
        initial: The starting weights, whose size sets each matrix's step.
        head: The name of the last layer.
        decay: Weight decay of the matrices but the last, at rate 1.
        head_boost: A factor on the last layer's step.
        logit_scale: The factor on the logits, which the last layer's step makes up for.
        dtype: Of the orthogonalisation.
        vector_rate: The rate of biases and gains, as a fraction of the matrices'.
        head_step: The typical step of one weight of the last layer.
    """

    def __init__(
        self,
        slices: list[ParameterSlice],
        initial: Tensor,
        head: str | None,
        *,
        decay: float = 0,
        head_boost: float = 1,
        logit_scale: float = 1,
        dtype: torch.dtype = torch.float32,
        vector_rate: float = 0.016,
        head_step: float = 0.0064,
    ) -> None:
        self.adam, self.decay, self.dtype, self.vector_rate = Adam(), decay, dtype, vector_rate
        matrices = [
            parameter_slice
            for parameter_slice in slices
            if len(parameter_slice.shape) > 1 and 1 < parameter_slice.shape[0] < parameter_slice.shape.numel()
        ]
        self.heads = {
            parameter_slice for parameter_slice in matrices if parameter_slice.name.rpartition(".")[0] == head
        }
        self.row_norms = {}  # of a step at rate 1
        for parameter_slice in matrices:
            if parameter_slice in self.heads:
                self.row_norms[parameter_slice] = (
                    head_boost * head_step * parameter_slice.shape[1:].numel() ** 0.5 / logit_scale
                )
            else:  # starting weights differ tenfold between kinds of network
                starting = float(parameter_slice.view(initial).norm()) / parameter_slice.shape[0] ** 0.5
                self.row_norms[parameter_slice] = max(0.05, starting / _KAIMING_ROW_NORM)

    def init(self, weights: Tensor) -> Tensors:
        return self.adam.init(weights)

    def update(
        self, weights: Tensor, gradient: Tensor, opt_state: Tensors, round_number: int
    ) -> tuple[Tensor, Tensors]:
        step, nesterov, new_state = self.adam.compute_step_and_momentum(gradient, opt_state, round_number)
        step *= self.vector_rate
        for parameter_slice, row_norm in self.row_norms.items():
            direction, layer_state = compute_muon_direction(
                parameter_slice.view_as_matrix(nesterov),
                parameter_slice.view_as_matrix(gradient),
                select_by_prefix(parameter_slice.name, opt_state),
                round_number,
                is_head=parameter_slice in self.heads,
                dtype=self.dtype,
            )
            parameter_slice.view_as_matrix(step).copy_(direction * row_norm)
            if parameter_slice not in self.heads:
                parameter_slice.view_as_matrix(step).add_(
                    parameter_slice.view_as_matrix(weights), alpha=self.decay
                )
            new_state |= add_key_prefix(parameter_slice.name, layer_state)
        return step, new_state


def orthogonalize(matrix: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `matrix` with its singular values near 1, after five Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, dtype).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    x = (matrix / matrix.norm().clamp(min=_MIN_NORM)).to(dtype)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.float()


def _compute_inverse_root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(normalize_covariance(covariance, damping=_DAMPING))
    return (vectors * values**-_POWER) @ vectors.T


def compute_muon_direction(
    momentum: Tensor,
    gradient: Tensor,
    opt_state: Tensors,
    round_number: int,
    *,
    is_head: bool = False,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensors]:
    """Return the whitened Muon direction, whose rows have mean norm 1, and the new state.

    `momentum` and `gradient` are shaped (outputs, positions, channels).

    The last layer is only whitened: its few rows are classes, which should not all move equally far.
    """
    shape = gradient.shape
    if shape[1] * shape[2] <= _MAX_JOINT_WIDTH:  # otherwise positions and channels are whitened separately
        momentum, gradient = (tensor.reshape(shape[0], 1, -1) for tensor in (momentum, gradient))
    axes = [axis for axis in (1, 2) if 1 < gradient.shape[axis] <= _MAX_WHITENED_WIDTH]
    new_state = dict(opt_state)
    for axis in axes:
        samples = gradient.movedim(axis, 0).flatten(1)
        past = opt_state.get(f"covariance{axis}", samples.new_zeros(()))
        new_state[f"covariance{axis}"] = torch.addmm(past, samples, samples.T, beta=_COVARIANCE_BETA)
        if round_number <= _REFRESH_ROUNDS or round_number % _REFRESH_ROUNDS == 0:
            new_state[f"root{axis}"] = _compute_inverse_root(new_state[f"covariance{axis}"])

    def whiten(tensor: Tensor) -> Tensor:
        for axis in axes:
            tensor = (tensor.movedim(axis, -1).contiguous() @ new_state[f"root{axis}"]).movedim(-1, axis)
        return tensor

    direction = whiten(momentum)
    if not is_head:
        direction = whiten(orthogonalize(direction.flatten(1), dtype).reshape(gradient.shape))
    direction = direction.reshape(shape)
    return direction * (len(direction) ** 0.5 / direction.norm().clamp(min=_MIN_NORM)), new_state
