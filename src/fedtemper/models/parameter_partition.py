"""Which of a network's tensors are shared in rounds, and which are frozen."""

import copy
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from fedtemper.tensors import Tensors


@dataclass(frozen=True)
class ParameterPartition:
    """A network's saved tensors by their role.

    Attributes:
        shared: The trainable parameters, which clients update. A tied parameter appears once.
        shared_buffers: The buffers that are averaged over clients, such as BatchNorm statistics.
        frozen: The tensors that never change, and that a site therefore gets only once.
    """

    shared: dict[str, nn.Parameter]
    shared_buffers: Tensors
    frozen: Tensors

    @classmethod
    def from_network(cls, network: nn.Module) -> Self:
        saved = {name: t for name, t in network.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
        trainable = {name: p for name, p in network.named_parameters() if p.requires_grad}
        buffers = {name: b for name, b in network.named_buffers() if name in saved and b.dtype != torch.bool}
        changing_ids = {id(tensor) for tensor in (trainable | buffers).values()}
        return cls(
            shared={name: parameter for name, parameter in trainable.items() if parameter.numel()},
            shared_buffers=buffers,
            frozen={
                name: tensor.detach() for name, tensor in saved.items() if id(tensor) not in changing_ids
            },
        )


def copy_network[Network: nn.Module](network: Network) -> Network:
    """Return a deep copy of `network` whose frozen parameters share their memory with the original."""
    frozen_views = {
        id(parameter): nn.Parameter(parameter.data, requires_grad=False)
        for parameter in network.parameters()
        if not parameter.requires_grad and type(parameter) is nn.Parameter
    }
    return copy.deepcopy(network, frozen_views)
