"""Named tensors that add up over sites, with a serialization that needs only their shapes."""

import math
from collections.abc import Iterable, Mapping
from itertools import islice

import torch
from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]


class MetricState(dict[str, Tensor]):
    """Sufficient statistics of metrics, as float64 tensors. The state of a union of images is a sum."""

    def __add__(self, other: "MetricState") -> "MetricState":
        """Return the sum of the tensors that both states have. A partial sum would be misleading."""
        return MetricState({name: tensor + other[name] for name, tensor in self.items() if name in other})

    def scale(self, factor: float) -> "MetricState":
        """Return the state in which every image has `factor` times its weight."""
        return MetricState({name: tensor * factor for name, tensor in self.items()})

    def to_lists(self) -> dict[str, list[float]]:
        return {name: tensor.flatten().tolist() for name, tensor in self.items()}

    @classmethod
    def from_lists(cls, lists: Mapping[str, list[float]], shapes: Shapes) -> "MetricState":
        """Invert `to_lists`. Raise ValueError unless `lists` has exactly the names and sizes of `shapes`."""
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        if {name: len(values) for name, values in lists.items()} != sizes:
            raise ValueError("its scores do not have the requested names and sizes")
        return cls.from_numbers((value for name in shapes for value in lists[name]), shapes)

    def to_numbers(self, shapes: Shapes) -> list[float]:
        """Return the values of the tensors in `shapes` as one list, for a secure sum."""
        return [value for name in shapes for value in self[name].flatten().tolist()]

    @classmethod
    def from_numbers(cls, numbers: Iterable[float], shapes: Shapes) -> "MetricState":
        """Invert `to_numbers`, consuming only as many of `numbers` as `shapes` needs."""
        values = iter(numbers)
        return cls(
            (name, torch.tensor(list(islice(values, math.prod(shape))), dtype=torch.float64).view(shape))
            for name, shape in shapes.items()
        )
