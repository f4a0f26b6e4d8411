"""The report's t-SNE map of features, and its example images."""

import torch
from torch import Tensor

from fedtemper.attacks.ascent import compute_input_gradient
from fedtemper.attacks.standard import STANDARD_ATTACKS
from fedtemper.config.recipes import BUILT_IN_DATA
from fedtemper.config.settings import Settings
from fedtemper.data.dataset import Images
from fedtemper.evaluation.evaluate import EvaluationSpec, sample_stratified
from fedtemper.evaluation.evaluator import EvaluationModel, Evaluator
from fedtemper.seeding import create_generator
from fedtemper.tensors import Tensors

_MAPPED_IMAGES, _EXAMPLES = 400, 8


def may_show_images(settings: Settings) -> bool:
    """Return whether the report may contain images. By default it may only for public data."""
    return settings.data in BUILT_IN_DATA if settings.show_images is None else settings.show_images


def compute_illustrations(
    evaluator: Evaluator, test: Images, spec: EvaluationSpec, with_examples: bool
) -> Tensors:
    """Return the t-SNE map of `test` and, `with_examples`, some images with their attacks and saliency."""
    mapped = test.take(sample_stratified(test, _MAPPED_IMAGES, spec.seed))
    features = evaluator.extract_head_inputs(mapped)
    illustrations: Tensors = {}
    if len(mapped) >= 10 and features.isfinite().all() and features.std(0).max() > 0:
        illustrations |= {"map": _compute_tsne(features, spec.seed), "map_labels": mapped.labels}
    if with_examples:
        shown = test.take(sample_stratified(test, _EXAMPLES, spec.seed))
        clean, rng = (
            shown.get_pixels().to(evaluator.device),
            create_generator(spec.seed, "examples", device=evaluator.device),
        )
        attacked = STANDARD_ATTACKS["pgd"](
            evaluator.model, clean, shown.labels.to(evaluator.device), spec.threat, rng
        )
        predictions = [evaluator.model(images).argmax(1).cpu() for images in (clean, attacked)]
        illustrations |= {
            "clean": clean,
            "attacked": attacked,
            "answers": torch.stack([shown.labels, *predictions]),
        }
        illustrations["saliency"] = _compute_saliency(evaluator.model, clean)
    return illustrations


def _compute_saliency(model: EvaluationModel, images: Tensor) -> Tensor:
    """Return the gradient magnitude of the top-two logit gap for each pixel, scaled to [0, 1]."""
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        first, second = model(images).topk(2).values.T
        size = compute_input_gradient(first - second, images).abs().amax(1, keepdim=True).nan_to_num()
    return size / size.amax((2, 3), keepdim=True).clamp(min=1e-30)


def _compute_tsne(features: Tensor, seed: int) -> Tensor:
    from sklearn.manifold import TSNE

    tsne = TSNE(perplexity=min(30, len(features) / 4), max_iter=500, random_state=seed % 2**32)
    return torch.from_numpy(tsne.fit_transform(features.numpy()))
