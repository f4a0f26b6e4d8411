"""A method is an attack and a loss. Both are pure: all noise comes in with the batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtemper.attacks.ascent import Model, ascend
from fedtemper.attacks.objectives import compute_kl_divergence
from fedtemper.attacks.threat import BALLS, Norm
from fedtemper.config.recipes import METHODS
from fedtemper.config.resolve import import_object
from fedtemper.config.resolved import MethodConfig
from fedtemper.errors import UsageError
from fedtemper.tasks import MULTICLASS, Task
from fedtemper.tasks.ordinal import Ordinal


@dataclass(frozen=True)
class Batch:
    """A batch of one client's images, with the attack parameters of this round."""

    images: Tensor  # float32 N,C,H,W in [0, 1]
    labels: Tensor
    noise: Tensor  # from the method's `draw_noise`
    class_counts: Tensor  # of the client's images, or all clients' in a secure sum of gradients
    epsilon: Tensor
    step_size: Tensor
    steps: int
    norm: Norm = "linf"


class Method:
    """What a client minimises: an attack, and a loss for each image.

    Unless a subclass says otherwise, that is cross-entropy on PGD examples (Madry et al., 2018). Take all
    randomness from `batch.noise`, and couple no images in the loss: a batch may arrive in parts.

    Attributes:
        has_adversary: False for a method that trains on clean images alone.
        default_logit_scale: The factor on the logits, unless `--logit-scale` gives one.
        task: Interprets logits and labels.
        config: The method's settings, such as `margin` and `kl_weight`.
    """

    has_adversary = True
    default_logit_scale = 1.0
    task: Task = MULTICLASS

    def __init__(self, config: MethodConfig) -> None:
        self.config = config
        self.logit_scale = config.logit_scale
        if config.grades:
            self.task = Ordinal(config.grades)

    def draw_noise(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Return the noise for `batch.noise`. The default is a uniform sample from the unit ball."""
        return BALLS[self.config.norm].sample_noise(images, generator)

    def attack(self, model: Model, batch: Batch) -> Tensor:
        """Return the images to train on.

        Args:
            model: From images to float32 logits, in eval mode.
            batch: The clean images, with the radius and the steps to use.
        """
        return ascend(
            lambda images: self.logit_scale * model(images),
            self.task.compute_loss,
            batch.images,
            batch.labels,
            epsilon=batch.epsilon,
            step_size=batch.step_size,
            steps=batch.steps,
            norm=batch.norm,
            offset=batch.epsilon * batch.noise,
        )

    def loss(self, model: Model, batch: Batch, adversarial: Tensor) -> Tensor:
        """Return a loss for each image.

        Args:
            model: From images to float32 logits, in train mode.
            batch: The clean images and their labels.
            adversarial: What `attack` returned, or the clean images in a round without an attack.
        """
        return self.task.compute_loss(self.logit_scale * model(adversarial), batch.labels)


class PredictionAttackMethod(Method):
    """Attacks the model's own clean prediction, not the label, from a small Gaussian offset.

    GEAR's cross-entropy to that prediction and TRADES's KL differ by a constant, so this is both.
    """

    def draw_noise(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Return the noise for `batch.noise`. The default is a uniform sample from the unit ball."""
        return torch.empty_like(images).normal_(generator=generator)

    def attack(self, model: Model, batch: Batch) -> Tensor:
        with torch.no_grad():
            clean = model(batch.images)
        return ascend(
            model,
            compute_kl_divergence,
            batch.images,
            clean,
            epsilon=batch.epsilon,
            step_size=batch.step_size,
            steps=batch.steps,
            norm=batch.norm,
            offset=0.001 * batch.noise,
            flat_start=True,
        )


def load_method_class(method: str | type[Method]) -> type[Method]:
    """Return the `Method` subclass for a built-in name, for `package.module:Class`, or for
    the class itself.
    """
    loaded = import_object(METHODS.get(method, method)) if isinstance(method, str) else method
    if not (isinstance(loaded, type) and issubclass(loaded, Method)):
        raise UsageError(f"--method {method} should name a subclass of fedtemper.methods.Method.")
    return loaded
