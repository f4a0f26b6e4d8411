"""Runs AutoAttack stages over many images, with progress and a checkpoint to resume from."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedtemper.attacks.auto import AutoAttackStage
from fedtemper.attacks.threat import ThreatModel
from fedtemper.data.dataset import Images
from fedtemper.evaluation.evaluator import Evaluator
from fedtemper.hardware import retry_on_out_of_memory
from fedtemper.progress import Progress
from fedtemper.seeding import derive_seed
from fedtemper.storage import read_json, write_json


class AttackCheckpoint:
    """The results of finished batches. `path` must be specific to the model, images, epsilon and seed."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.batches: dict[str, list[Any]] = {}
        if path:
            with suppress(OSError):  # a missing or damaged journal only costs time
                self.batches = read_json(path)

    def record(self, key: str, outcome: Tensor) -> None:
        self.batches[key] = outcome.tolist()
        if self._path:
            write_json(self._path, self.batches)


def run_stages(
    stages: list[AutoAttackStage],
    evaluator: Evaluator,
    images: Images,
    candidates: Tensor,
    class_count: int,
    threat: ThreatModel,
    seed: int,
    attack_checkpoint: AttackCheckpoint,
    progress: Progress,
) -> Tensor:
    """Run `stages` in turn on the `candidates` that are still correct, and return the robust mask."""

    def attack(stage: AutoAttackStage, index: Tensor) -> Tensor:
        pixels, labels = (
            images.get_pixels(index).to(evaluator.device),
            images.labels[index].to(evaluator.device),
        )
        return stage.compute_robust_mask(evaluator.model, pixels, labels, class_count, threat, seed).cpu()

    robust_mask = candidates.clone()
    for stage in stages if threat.epsilon else []:
        targets = robust_mask.nonzero()[: stage.max_image_count, 0]
        if not len(targets):
            break
        with progress.track_task(stage.name, len(targets)) as advance:
            for index in targets.tensor_split(-(-len(targets) // max(100, evaluator.pass_size))):
                key = f"{stage.name}-{stage.queries}-{derive_seed(*index.tolist())}"
                if key not in attack_checkpoint.batches:
                    attack_checkpoint.record(key, retry_on_out_of_memory(partial(attack, stage), index))
                robust_mask[index] = torch.tensor(attack_checkpoint.batches[key])
                advance(len(index))
    return robust_mask
