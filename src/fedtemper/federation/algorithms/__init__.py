"""What a client sends in a round. To add an algorithm, write one file and name it in `ALGORITHMS`."""

from fedtemper.config.recipes import ALGORITHMS
from fedtemper.config.resolve import import_object
from fedtemper.federation.algorithms.base import ClientAlgorithm


def load_algorithm_class(name: str) -> type[ClientAlgorithm]:
    return import_object(ALGORITHMS[name])
