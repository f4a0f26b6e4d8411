"""The projected gradient ascent loop that training and evaluation share."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedtemper.attacks.threat import BALLS, Norm
from fedtemper.tasks import MULTICLASS, Task

Model = Callable[[Tensor], Tensor]
Objective = Callable[[Tensor, Tensor], Tensor]


def compute_input_gradient(losses: Tensor, images: Tensor) -> Tensor:
    """Return the gradient of `losses.sum()` with respect to `images`, or zeros if it does
    not depend on them.
    """
    if not losses.requires_grad:
        return torch.zeros_like(images)
    return torch.autograd.grad(losses.sum(), images, materialize_grads=True)[0]


def _compute_gradient_and_logits(
    model: Model, objective: Objective, images: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradient of the summed `objective` with respect to `images`, and the logits."""
    if not torch.compiler.is_compiling():
        with torch.enable_grad():
            logits = model(images.requires_grad_())
            return compute_input_gradient(objective(logits, targets), images), logits

    def compute_total(inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(inputs)
        return objective(logits, targets).sum(), logits

    # torch.compile traces torch.func but not torch.autograd.grad. Eager mode needs the latter, because
    # torch.func rejects many custom autograd functions.
    with torch.no_grad():
        return torch.func.grad(compute_total, has_aux=True)(images)


def ascend(
    model: Model,
    objective: Objective,
    images: Tensor,
    targets: Tensor,
    *,
    epsilon: float | Tensor,
    step_size: float | Tensor | Callable[[int], float],
    steps: int,
    norm: Norm = "linf",
    momentum: float = 0,
    offset: Tensor | None = None,
    flat_start: bool = False,
    unbroken: Tensor | None = None,
    judge: Model | None = None,
    task: Task = MULTICLASS,
) -> Tensor:
    """Maximize `objective` by projected gradient ascent in the epsilon ball and [0, 1] (Madry et al., 2018).

    Args:
        model: From images to logits.
        objective: From logits and `targets` to a value for each image.
        images: The centres of the balls, as N,C,H,W.
        targets: Whatever `objective` takes: labels, or reference logits.
        epsilon: The radius of the balls.
        step_size: The length of a step, or a function of the step index that returns it.
        steps: The number of steps.
        norm: The norm of the radius and of the steps.
        momentum: The fraction of the earlier directions that each step keeps.
        offset: Where to start, relative to the images.
        flat_start: For an objective whose gradient vanishes at the image itself. Where rounding loses the
            small offset too, the first step follows the offset.
        unbroken: A mask that is all true, if the targets are labels. An image is then dropped at its first
            misclassified iterate, and cleared in the mask.
        judge: The exact model, where `model` only approximates it. It must confirm each such iterate.
        task: Decides whether an iterate is misclassified.

    Returns:
        The last iterates, of the images that were not dropped.
    """
    ball = BALLS[norm](images, epsilon)
    point = images.detach() if offset is None else ball.project_(images + offset)
    velocity = None
    for step in range(steps):
        if not len(point):
            break
        gradient, logits = _compute_gradient_and_logits(model, objective, point, targets)
        if flat_start and step == 0 and offset is not None:
            gradient = torch.where(gradient == 0, offset, gradient)
        if momentum:
            gradient = gradient / gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-30)
            velocity = gradient = gradient if velocity is None else gradient.add_(velocity, alpha=momentum)
        step_length = step_size(step) if callable(step_size) else step_size
        iterate = point.detach()
        point = ball.project_(iterate + step_length * ball.compute_steepest_direction(gradient))
        if unbroken is not None and not (correct_mask := task.is_correct(logits, targets)).all():
            if judge:
                wrong = ~correct_mask
                correct_mask[wrong] = task.is_correct(judge(iterate[wrong]), targets[wrong])
            unbroken[unbroken.clone()] = correct_mask
            point, targets = point[correct_mask], targets[correct_mask]
            velocity = None if velocity is None else velocity[correct_mask]
            ball.select_rows_(correct_mask)
    return point
