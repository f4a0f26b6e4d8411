"""A network's trainable parameters as one flat vector."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedtemper.models.parameter_partition import ParameterPartition
from fedtemper.tensors import Tensors, add_key_prefix, select_by_prefix


@dataclass(frozen=True)
class ParameterSlice:
    """The location of one parameter in the flat vector. Convolution kernels may be stored channels-last."""

    name: str
    start: int
    shape: torch.Size
    channels_last: bool

    def view(self, vector: Tensor) -> Tensor:
        order = (0, 2, 3, 1) if self.channels_last else range(len(self.shape))
        ordered = vector[self.start : self.start + self.shape.numel()].view(
            [self.shape[axis] for axis in order]
        )
        return ordered.permute(0, 3, 1, 2) if self.channels_last else ordered

    def view_as_matrix(self, vector: Tensor) -> Tensor:
        """Return this parameter's view of `vector`, shaped (outputs, kernel positions, input channels)."""
        return self.view(vector).view(*self.shape[:2], -1).transpose(1, 2)


class FlatNetwork:
    """Rebinds the trainable parameters of `network` and their gradients as views of two flat vectors.

    A tied parameter has one slice, and a frozen or empty one has none.
    """

    def __init__(self, network: nn.Module, channels_last: bool) -> None:
        self.network = network
        partition = ParameterPartition.from_network(network)
        trainable = partition.shared
        self.slices: list[ParameterSlice] = []
        size = 0
        for name, parameter in trainable.items():
            self.slices.append(
                ParameterSlice(name, size, parameter.shape, channels_last and parameter.dim() == 4)
            )
            size += parameter.numel()
        self.parameters = torch.empty(size, device=next(iter(trainable.values())).device)
        self.gradient = torch.zeros_like(self.parameters)
        for parameter_slice, parameter in zip(self.slices, trainable.values(), strict=True):
            parameter.data = parameter_slice.view(self.parameters).copy_(parameter.detach())
            parameter.grad = parameter_slice.view(self.gradient)
        self._buffer_names = list(partition.shared_buffers)

    @property
    def sizes(self) -> list[int]:
        return [parameter_slice.shape.numel() for parameter_slice in self.slices]

    @property
    def buffers(self) -> Tensors:
        return {name: self.network.get_buffer(name) for name in self._buffer_names}

    def copy_weights(self) -> Tensors:
        """Return a copy of the parameter vector and of the buffers."""
        live = {"parameters": self.parameters, **add_key_prefix("buffers", self.buffers)}
        return {name: tensor.clone() for name, tensor in live.items()}

    def load(self, weights: Tensors) -> None:
        self.parameters.copy_(weights["parameters"])
        for name, value in select_by_prefix("buffers", weights).items():
            self.network.get_buffer(name).copy_(value)
