"""Trains each client's GAN before round one, with checkpoints in a cache that runs share."""

import hashlib
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from filelock import FileLock

from fedtemper.config.resolved import RuntimeConfig, SynthesisConfig
from fedtemper.data.dataset import Images
from fedtemper.hardware import count_available_cores
from fedtemper.progress import Advance, Progress
from fedtemper.seeding import create_generator
from fedtemper.storage import compute_digest
from fedtemper.synthesis.gan import Gan, choose_epoch_count
from fedtemper.synthesis.quality import GanQuality, assess_quality
from fedtemper.tensors import Tensors, get_cache_path, read_tensors, write_tensors
from fedtemper.workers import WorkerPool

_GAN_VERSION = 1
_MIN_IMAGES = 10
_JUDGED_IMAGES = 256
_SECONDS_BETWEEN_CHECKPOINTS = 15
_global_generator = threading.Lock()  # initial weights come from it


@dataclass(frozen=True)
class SynthesisResult:
    quality: GanQuality | None = None
    images: Images | None = None
    trunk: Tensors | None = None
    preview: Images | None = None


def synthesize_images(
    clients: list[Images],
    counts: list[int],
    config: SynthesisConfig,
    runtime: RuntimeConfig,
    progress: Progress,
) -> list[SynthesisResult]:
    """Return `counts` images for each client, from its GAN or, if that is unusable, by
    repeating real images.
    """
    if config.synthesis == "repeat":
        results = [SynthesisResult()] * len(clients)
    else:
        results = _generate_with_gans(clients, counts, config, runtime, progress)
    # A scarce client's classes would be lost without the weight that these images give it.
    return [
        replace(result, images=_repeat_images(images, count)) if count and not result.images else result
        for result, images, count in zip(results, clients, counts, strict=True)
    ]


def _generate_with_gans(
    clients: list[Images],
    counts: list[int],
    config: SynthesisConfig,
    runtime: RuntimeConfig,
    progress: Progress,
) -> list[SynthesisResult]:
    """Train the clients' GANs in parallel, and sample from each."""
    results = [
        SynthesisResult(GanQuality("too few images")) if count else SynthesisResult() for count in counts
    ]
    jobs = [n for n, count in enumerate(counts) if count and len(clients[n]) >= _MIN_IMAGES]
    if not jobs:
        return results
    # One thread each, so that a GAN's weights do not depend on how many others there are.
    stops = [
        threading.Event()
        for _ in range(min(count_available_cores(), len(jobs)) if runtime.device == "cpu" else 1)
    ]
    workers = WorkerPool(stops, 1, cancel=threading.Event.set)
    try:
        with progress.track_task(
            "GAN epochs", sum(_get_epoch_count(clients[n], config) for n in jobs)
        ) as advance:
            done = workers.map(
                lambda stop, n: _sample(
                    train_gan(clients[n], config, runtime, stop, advance), clients[n], counts[n]
                ),
                jobs,
                cost=lambda n: len(clients[n]),
            )
            for n, result in zip(jobs, done, strict=True):
                results[n] = result
    finally:
        workers.close()
    return results


def count_gan_holdout(image_count: int) -> int:
    """Return how many of `image_count` real images are withheld from the GAN, to detect memorization."""
    return min(100, max(2, image_count // 20))


def train_gan(
    images: Images, config: SynthesisConfig, runtime: RuntimeConfig, stop: threading.Event, advance: Advance
) -> Gan:
    """Train a GAN on `images`, resuming from the cache. It uses only the client's own classes."""
    held, local_labels = images.labels.unique(return_inverse=True)
    height, width, channels = images.store.shape[1:]
    with _global_generator:
        gan = Gan(
            (channels, height, width),
            len(held),
            config.seed,
            torch.device(runtime.device),
            runtime.precision,
        )
    epochs = _get_epoch_count(images, config)
    content = [hashlib.sha256(t.cpu().numpy().data).hexdigest() for t in (images.get_stored(), local_labels)]
    key = compute_digest(
        _GAN_VERSION, content, height, width, epochs, config.seed, runtime.device, runtime.precision
    )
    path = get_cache_path("gans", key)
    with FileLock(path.with_suffix(".lock")):
        with suppress(OSError):  # a missing or damaged checkpoint only costs time
            gan.load_state_dict(read_tensors(path)[0])
            advance(gan.epochs_done)
        saved = time.monotonic()
        for epoch in gan.train(
            _split_holdout(replace(images, labels=local_labels), gan.seed)[0], epochs, stop
        ):
            advance()
            if epoch == epochs or time.monotonic() - saved > _SECONDS_BETWEEN_CHECKPOINTS:
                write_tensors(path, gan.state_dict())
                saved = time.monotonic()
    return gan


def _sample(gan: Gan, images: Images, count: int) -> SynthesisResult:
    if not gan.is_finite():
        return SynthesisResult(GanQuality("diverged"))
    held, local_labels = images.labels.unique(return_inverse=True)
    generated = gan.sample(replace(images, labels=local_labels), max(count, _JUDGED_IMAGES))
    quality = assess_quality(generated, *_split_holdout(images, gan.seed))
    if not quality.is_usable:
        return SynthesisResult(quality, preview=generated)
    retained = Images.from_store(generated.store[:count], held[generated.labels[:count]])
    return SynthesisResult(quality, retained, gan.get_trunk(), generated)


def _split_holdout(images: Images, seed: int) -> tuple[Images, Images]:
    """Return the images that the GAN trains on, and those that are held out."""
    order = torch.randperm(len(images), generator=create_generator(seed, "gan hold-out"))
    unseen = count_gan_holdout(len(images))
    return images.take(order[unseen:]), images.take(order[:unseen])


def _repeat_images(images: Images, count: int) -> Images:
    index = torch.arange(count) % len(images)
    return Images.from_store(images.get_stored(index).cpu(), images.labels[index])


def _get_epoch_count(images: Images, config: SynthesisConfig) -> int:
    return config.gan_epochs or choose_epoch_count(len(images))
