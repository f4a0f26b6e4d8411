"""An evaluator that computes a frozen backbone's features of each image once, and caches them on disk."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fedtemper.config.backbone import BackboneConfig
from fedtemper.data.dataset import Images
from fedtemper.evaluation.evaluator import Evaluator
from fedtemper.models.classifier import Classifier
from fedtemper.models.profile import ModelProfile
from fedtemper.progress import SILENT, Progress
from fedtemper.storage import compute_digest, get_cache_directory
from fedtemper.tensors import read_tensors, write_tensors

_ROWS_PER_FILE = 1024  # an interrupted extraction keeps its finished files


class FrozenBackboneEvaluator(Evaluator):
    """Takes clean logits from cached float32 features. Attacks still run the whole network."""

    def __init__(
        self, classifier: Classifier, config: BackboneConfig, profile: ModelProfile, device: torch.device
    ) -> None:
        super().__init__(classifier, profile, classifier.format, device)
        self._classifier: Any = self.model.model
        self._backbone_key = config.model_dump(
            include={"weights_digest", "architecture", "arguments", "mean", "std", "input_size"}
        )

    def compute_logits(self, images: Images) -> Tensor:
        if len(self._classifier.views) > 1:
            return super().compute_logits(images)
        outputs = self._classifier.network.classify_features(self.extract_head_inputs(images).to(self.device))
        return self._classifier.calibrate_logits(outputs).cpu()

    def extract_head_inputs(self, images: Images) -> Tensor:
        return self.load_features(images, [self._classifier.network.depth])[0]

    def load_features(
        self, images: Images, depths: Sequence[int], progress: Progress = SILENT
    ) -> list[Tensor]:
        """Return the features of `images` at each of `depths`, and compute those that are not cached."""
        widths = self._classifier.network.measure_widths(depths)
        store = images.store.cpu().contiguous()
        key = compute_digest(self._backbone_key, store.shape, hashlib.sha256(store.numpy().data).hexdigest())
        directory = get_cache_directory("features") / key
        directory.mkdir(exist_ok=True)
        features = [torch.full((len(images), width), torch.nan) for width in widths]
        for depth, matrix in zip(depths, features, strict=True):
            for path in directory.glob(f"{depth}-*.safetensors"):
                with suppress(OSError):  # a damaged file only costs time
                    cached = read_tensors(path)[0]
                    is_cached = torch.isin(images.rows, cached["rows"])
                    matrix[is_cached] = cached["features"][
                        torch.searchsorted(cached["rows"], images.rows[is_cached])
                    ]
        missing = torch.stack([matrix[:, 0] for matrix in features]).isnan().any(0).nonzero()[:, 0]
        if not len(missing):
            return features
        with progress.track_task("features", len(missing)) as advance:
            for index in missing[images.rows[missing].argsort()].split(_ROWS_PER_FILE):
                rows = images.rows[index]
                computed = self.map_chunks(
                    lambda model, pixels, *_: torch.cat(
                        model.model.network.extract_features(pixels, depths), 1
                    ),  # type: ignore[union-attr, operator]
                    images.take(index),
                    advance,
                )
                for depth, matrix, block in zip(depths, features, computed.split(widths, 1), strict=True):
                    matrix[index] = block
                    path = directory / f"{depth}-{compute_digest(rows.tolist())}.safetensors"
                    with suppress(OSError):
                        write_tensors(path, {"rows": rows, "features": block}, is_secret=True)
        return features
