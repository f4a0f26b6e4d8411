"""The triage attack against pyautoattack's APGD parts, on 300 images. The remark is the survivors.

FEDTEMPER_BENCH_RUN names the run to attack, as in bench_attacks.py.
"""

import bench_attacks
import torch
from common import DEVICE, seconds

from fedtemper.attacks.threat import ThreatModel
from fedtemper.config.types import DEFAULT_ATTACKS
from fedtemper.evaluation.evaluate import EvaluationSet, EvaluationSpec, evaluate
from fedtemper.evaluation.evaluator import Evaluator
from fedtemper.evaluation.triage import Triage
from fedtemper.models.profile import profile_model
from fedtemper.tasks import MULTICLASS

IMAGES = 300


def _timed(count_survivors):
    model, images, epsilon = bench_attacks.subject(IMAGES)
    profile = profile_model(model.network, model.format, len(model.classes))
    with Evaluator(model, profile, model.format, torch.device(DEVICE)) as evaluator:
        evaluator.compute_logits(images)
        survivors = []
        elapsed = seconds(lambda: survivors.append(count_survivors(evaluator, images, ThreatModel(epsilon))))
    return len(images) / elapsed, f"{survivors[0]} of {len(images)}"


def triage():
    def count(evaluator, images, threat):
        correct = MULTICLASS.is_correct(evaluator.compute_logits(images), images.labels)
        return int(Triage(evaluator, images.take(correct), threat, 0).compute_robust_mask().sum())

    return _timed(count)


def whole_evaluation():
    def count(evaluator, images, threat):
        spec = EvaluationSpec(evaluator.model.model.classes, threat, DEFAULT_ATTACKS, IMAGES, 0)
        return round(evaluate(evaluator, EvaluationSet(images), spec)[1].attacked["worst"].hits)

    return _timed(count)


def pyautoattack():
    """APGD-CE and targeted APGD as the standard suite runs them, on the same channels-last float32 model."""
    from pyautoattack import AutoAttack

    def count(evaluator, images, threat):
        model, pixels, labels = evaluator.model, images.get_pixels().to(DEVICE), images.labels.to(DEVICE)
        suite = AutoAttack(model, eps=threat.epsilon, seed=0, device=DEVICE, version="standard")
        suite.attacks_to_run = ["apgd-ce", "apgd-t"]
        attacked, _ = suite.run_standard_evaluation(pixels.contiguous(), labels, batch_size=100)
        return int(MULTICLASS.is_correct(model(attacked), labels).sum())

    return _timed(count)
