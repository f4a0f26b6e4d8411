"""The trainable layers of a network, and their inputs as matrices for per-sample gradients."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedtemper.models.convolution import is_plain_convolution
from fedtemper.models.flat import FlatNetwork, ParameterSlice
from fedtemper.tensors import Tensors


@dataclass(frozen=True)
class Layer:
    """A module with trainable parameters of its own, by their names in it."""

    name: str
    module: nn.Module
    slices: dict[str, ParameterSlice]

    @property
    def is_affine(self) -> bool:
        """Whether a per-sample gradient is a product of the layer's input rows and output gradients."""
        is_product = type(self.module) is nn.Linear or is_plain_convolution(self.module)
        return is_product and "weight" in self.slices

    def to_input_rows(self, inputs: Tensor, whitener: Tensors) -> Tensor:
        """Return `inputs` whitened and unfolded to (images, locations, kernel positions * channels)."""
        roots = {name: tensor.to(inputs.dtype) for name, tensor in whitener.items()}
        values = self._pad_inputs(inputs)
        if "mean" in roots:
            values = values - roots["mean"]
        if "channels" in roots:
            values = values @ roots["channels"]
        patches = self._view_patches(values)
        if "positions" in roots:
            mixed = roots["positions"] @ patches.permute(3, 4, 0, 1, 2, 5).reshape(
                len(roots["positions"]), -1
            )
            rows = mixed.view(len(mixed), len(patches), -1, patches.shape[-1]).permute(1, 2, 0, 3).flatten(2)
        else:
            rows = patches.reshape(len(patches), -1, patches.shape[3:].numel())
        return rows @ roots["joint"] if "joint" in roots else rows

    def to_output_rows(self, gradient: Tensor) -> Tensor:
        """Return `gradient` reshaped to (images, locations, outputs)."""
        if isinstance(self.module, nn.Conv2d):
            gradient = gradient.permute(0, 2, 3, 1)
        return gradient.reshape(len(gradient), -1, gradient.shape[-1])

    def _pad_inputs(self, inputs: Tensor) -> Tensor:
        """Return `inputs` with the layer's zero padding, and with channels last."""
        if not isinstance(self.module, nn.Conv2d):
            return inputs.reshape(len(inputs), -1, inputs.shape[-1])
        rows, columns = map(int, self.module.padding)
        return F.pad(inputs.permute(0, 2, 3, 1), (0, 0, columns, columns, rows, rows))

    def _view_patches(self, values: Tensor) -> Tensor:
        """Return a view of `values` shaped (images, height, width, kernel height, kernel width, channels)."""
        module = self.module
        if not isinstance(module, nn.Conv2d):
            return values[:, :, None, None, None]
        for axis, (size, stride, gap) in enumerate(
            zip(module.kernel_size, module.stride, module.dilation, strict=True)
        ):
            values = values.unfold(1 + axis, gap * (size - 1) + 1, stride)[..., ::gap]
        return values.movedim(3, 5)


@dataclass(frozen=True)
class LayerCall:
    """One use of a layer in a pass."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    output: Any  # where the gradient at its output arrives, even if that is then changed in place


def list_layers(flat: FlatNetwork) -> list[Layer]:
    slices: dict[str, dict[str, ParameterSlice]] = {}
    for parameter_slice in flat.slices:
        owner, _, name = parameter_slice.name.rpartition(".")
        slices.setdefault(owner, {})[name] = parameter_slice
    return [Layer(name, flat.network.get_submodule(name), local) for name, local in slices.items()]


@contextmanager
def record_calls(layers: list[Layer]) -> Iterator[dict[str, list[LayerCall]]]:
    """Yield a mapping that collects the arguments and output of each call of `layers`."""
    calls: dict[str, list[LayerCall]] = {layer.name: [] for layer in layers}

    def record(
        name: str, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any
    ) -> None:
        has_edge = isinstance(output, Tensor) and output.requires_grad
        edge = torch.autograd.graph.get_gradient_edge(output) if has_edge else None
        detached = tuple(item.detach() if isinstance(item, Tensor) else item for item in arguments)
        calls[name].append(LayerCall(detached, keywords, edge))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.module.register_forward_hook(partial(record, layer.name), with_kwargs=True)
            )
        yield calls
