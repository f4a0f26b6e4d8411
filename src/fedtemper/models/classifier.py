"""A trained network as it is evaluated, exported and used."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedtemper.config.image_format import ImageFormat
from fedtemper.config.resolved import ModelConfig, has_shifted_views
from fedtemper.metrics.calibration_parameters import CalibrationParameters
from fedtemper.tasks import MULTICLASS, Task

_DIAGONALS = ((-1, -1), (1, 1), (-1, 1), (1, -1))
View = tuple[int, int, bool]  # rows and columns to move by, and whether to mirror


def list_views(config: ModelConfig) -> list[View]:
    """Return the test-time augmentations for `config`. They use only transforms that training used."""
    count, may_mirror = config.views, config.augment == "shift-flip"
    if not has_shifted_views(count, config.augment):
        return [(0, 0, False), (0, 0, True)][:count]
    return [(*shift, may_mirror and n >= 2) for n, shift in enumerate(_DIAGONALS[:count])]


class Classifier(nn.Module):
    """A trained model: float N,C,H,W in [0, 1] to logits, with the scale that it was trained at.

    The logits are averaged over the test-time augmentations, so a perturbation must fool all of them.
    Their argmax is the class at the operating point, and `probabilities` takes that shift out again.
    """

    def __init__(
        self,
        network: nn.Module,
        config: ModelConfig,
        classes: tuple[str, ...],
        image_format: ImageFormat,
        decision: CalibrationParameters | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.task: Task = MULTICLASS
        self.logit_scale = config.logit_scale
        self.norm = config.norm
        self.views = list_views(config)
        self.classes = classes
        self.format = image_format
        self.run_directory: str | None = None  # where it was loaded from, which knows what it trained on
        self.positive_class: str | None = None  # where the user has named it
        self.grades: tuple[int, ...] | None = None  # of each class, in an ordinal task
        self.decision = decision
        empty = (0.0,) * len(classes)
        self.offset: Tensor
        self.bias: Tensor
        self.register_buffer("offset", torch.tensor(decision.offset if decision else empty), persistent=False)
        self.register_buffer("bias", torch.tensor(decision.bias if decision else empty), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.calibrate_logits(
            torch.stack([self.network(_apply_view(x, *view)) for view in self.views]).mean(0)
        )

    def calibrate_logits(self, outputs: Tensor) -> Tensor:
        """Return the logits for the network's `outputs`."""
        logits = outputs * self.logit_scale
        # In float32 even under autocast, whose rounding would move the threshold.
        return logits.float() * self.decision.scale + (self.bias + self.offset) if self.decision else logits

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the class probabilities for this model's `logits`. They are calibrated if the run was."""
        return self.task.compute_probabilities(logits - self.offset.to(logits.device))

    def extra_repr(self) -> str:
        return f"views={self.views}" + (f", {self.decision}" if self.decision else "")


def _apply_view(images: Tensor, rows: int, column_count: int, mirrored: bool) -> Tensor:
    if rows or column_count:
        height, width = images.shape[2:]
        padded = F.pad(images, (1, 1, 1, 1), "replicate")
        images = padded[
            :, :, 1 + rows : 1 + rows + height, 1 + column_count : 1 + column_count + width
        ].clone()
    return images.flip(3) if mirrored else images
