"""What the benchmarks share. A contender is a function that returns (value, remark)."""

import resource
import sys
import time
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import torch

WORK = Path(__file__).parent / ".work"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def seconds(work, *arguments, **keywords) -> float:
    started = time.perf_counter()
    work(*arguments, **keywords)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def random_images(count: int, shape=(32, 32, 3), class_count: int = 10):
    """Training takes as long on noise as on photographs."""
    rng = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, *shape), dtype=torch.uint8, generator=rng), torch.arange(
        count
    ) % class_count


def peak_memory() -> str:
    return f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"


def without_unused_imports() -> None:
    """Lets fluke and torchattacks load without their data downloaders and experiment trackers."""
    names = [f"torchvision{part}" for part in ("", ".datasets", ".datasets.utils", ".models", ".transforms")]
    for name in [*names, "datasets", "wandb", "clearml", "torch.utils.tensorboard"]:
        sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None), __version__="0")


def round_seconds(data, **overrides) -> tuple[float, int]:
    """Return the duration and the image count of the second round."""
    return time_rounds(data, 2, **overrides)[-1]


def time_rounds(data, round_count: int, **overrides) -> list[tuple[float, int]]:
    """Return the duration and the image count of each of the first rounds, as `fedtemper train` runs them."""
    from contextlib import closing

    from fedtemper.config.arguments import UserCode
    from fedtemper.config.resolve import resolve_settings
    from fedtemper.engines.local import LocalEngine
    from fedtemper.federation.client import ClientData
    from fedtemper.hardware import configure_kernels
    from fedtemper.progress import SILENT
    from fedtemper.workflows.setup import create_simulation

    splits = {"train": data, "test": (255 - data[0][:10], data[1][:10])}
    simulation = create_simulation(
        resolve_settings({"data": "<object>", "near_copies": False, **overrides}), splits, UserCode(), SILENT
    )
    experiment = simulation.experiment
    clients = [experiment.create_client(ClientData(images)) for images in simulation.partition.train]
    engine = LocalEngine(clients, experiment.create_trainer, experiment.spec.runtime)
    model = experiment.create_trainer().flat
    server = experiment.create_server(model, engine.sizes)
    with configure_kernels(deterministic=False), closing(engine):
        rounds = server.run_rounds(server.create_initial_state(model.copy_weights()), engine)
        summaries = []
        durations = [seconds(lambda: summaries.append(next(rounds)[1])) for _ in range(round_count)]
    return [
        (duration, summary.metrics.images) for duration, summary in zip(durations, summaries, strict=True)
    ]
