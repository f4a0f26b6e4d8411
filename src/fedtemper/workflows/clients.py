"""A simulation's clients, with the synthetic images that they make before round one."""

from dataclasses import asdict
from typing import Any

import torch

from fedtemper.federation.client import ClientData
from fedtemper.federation.concealment import Concealment, derive_secret
from fedtemper.federation.messages import ClientSize
from fedtemper.progress import Progress
from fedtemper.runs.directory import Run
from fedtemper.synthesis.amounts import choose_synthetic_counts
from fedtemper.synthesis.quality import GanQuality
from fedtemper.synthesis.stage import synthesize_images
from fedtemper.tensors import Tensors, write_tensors
from fedtemper.workflows.illustrations import may_show_images
from fedtemper.workflows.setup import Simulation

_PREVIEW_IMAGES, _PREVIEW_CLIENTS = 16, 10


def report_on_gan(name: str, size: ClientSize, quality: GanQuality, progress: Progress) -> dict[str, Any]:
    """Return the report's row for the GAN of client `name`, and print a note if it is unusable."""
    row = {"name": name, "real": size.real, "used": size.synthetic, **asdict(quality)}
    if quality.is_usable:
        return row
    progress.print_note(
        f"The GAN of {name} is not used ({quality.verdict}); it repeats its real images instead."
    )
    return row | {"used": 0, "repeated": size.synthetic}


def list_concealments(simulation: Simulation, clients: list[ClientData]) -> list[Concealment | None]:
    """Return what each of `clients` would use as a site in a secure sum, or None for each without one."""
    spec, hashes = simulation.experiment.spec, simulation.dataset.identities.hashes
    if not spec.schedule.secure_sum:
        return [None] * len(clients)
    class_counts = torch.stack([client.real.count_classes(len(spec.classes)) for client in clients]).sum(0)
    return [
        Concealment(
            ClientSize(size, client.size.synthetic), class_counts, derive_secret(hashes[images.rows.numpy()])
        )
        for size, client, images in zip(
            simulation.public_sizes, clients, simulation.partition.train, strict=True
        )
    ]


def prepare_clients(simulation: Simulation, progress: Progress, run: Run | None = None) -> list[ClientData]:
    """Return each client's real and synthetic images. With `run`, also store the quality of each GAN."""
    spec, real = simulation.experiment.spec, simulation.partition.train
    counts = choose_synthetic_counts(simulation.public_sizes, spec.synthesis)
    if not any(counts):
        if spec.synthesis.synthesis != "none":
            progress.print_note(
                "No client is scarce, so none synthesises. --synthesis-clients all makes every one."
            )
        return [ClientData(images) for images in real]
    created = synthesize_images(real, counts, spec.synthesis, spec.runtime, progress)

    reports = []
    previews: Tensors = {}
    for name, images, result in zip(simulation.partition.names, real, created, strict=True):
        if result.quality is None:
            continue
        size = ClientData(images, result.images).size
        reports.append(report_on_gan(name, size, result.quality, progress))
        if result.preview and may_show_images(simulation.settings) and len(previews) < _PREVIEW_CLIENTS:
            previews[name] = result.preview.get_pixels(slice(_PREVIEW_IMAGES))
    if run and reports:
        write_tensors(run.synthesis_file, previews, reports)
    return [
        ClientData(images, result.images, result.trunk) for images, result in zip(real, created, strict=True)
    ]
