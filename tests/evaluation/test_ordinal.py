"""Ordinal grades: their order, loss and kappa."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backbones import CONVOLUTIONAL, write_weights
from helpers import QUICK, InProcessTransport, deploy, make_method, make_random_image, make_site_handler
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score, confusion_matrix

import fedtemper
from fedtemper import UsageError
from fedtemper.config.grades import resolve_grades
from fedtemper.config.resolve import resolve_settings
from fedtemper.metrics.statistics import compute_quadratic_kappa
from fedtemper.report.tables import build_probability_table
from fedtemper.tasks.ordinal import Ordinal
from fedtemper.tensors import read_tensors

NAMES = np.array(["none", "mild", "severe"])
ORDINAL = {"task": "ordinal", "class_order": "none,mild,severe"}


def make_graded_images(count, seed=0):
    grades = np.arange(count) % 3
    return make_random_image(seed, (count, 8, 8)) // 2 + 50 * grades[:, None, None].astype(np.uint8), NAMES[
        grades
    ]


def test_loss_is_mean_of_class_and_threshold_cross_entropies():
    logits, grades = torch.randn(6, 3, generator=torch.Generator().manual_seed(0)), torch.tensor([1, 0, 2])
    labels = torch.arange(6) % 3
    expected = F.cross_entropy(logits, labels, reduction="none")
    for threshold in (1, 2):
        probability = logits.softmax(1)[:, grades >= threshold].sum(1)
        expected += F.binary_cross_entropy(
            probability, (grades[labels] >= threshold).float(), reduction="none"
        )
    torch.testing.assert_close(Ordinal((1, 0, 2)).compute_loss(logits, labels), expected / 2)


@pytest.mark.parametrize("name", ["temper", "gear", "calfat", "pgd", "trades", "mart", "plain"])
def test_every_method_uses_order(name):
    class Batch:
        images, labels, class_counts = torch.eye(3)[1:] * 5, torch.tensor([0, 0]), torch.ones(3)

    near, far = make_method(name, task="ordinal").loss(lambda images: images, Batch, Batch.images)
    assert far > near + 1


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=2), st.permutations(range(4)))
def test_kappa_matches_scikit_learn(pairs, grades):
    labels, predictions = np.array([*pairs, (0, 1)]).T
    confusion = torch.tensor(confusion_matrix(labels, predictions, labels=range(4)))
    grade_of = np.array(grades)
    expected = cohen_kappa_score(
        grade_of[labels], grade_of[predictions], labels=range(4), weights="quadratic"
    )
    assert compute_quadratic_kappa(confusion, grades) == pytest.approx(expected)


def test_order_comes_from_numbers_or_from_user():
    assert resolve_grades(resolve_settings({"task": "ordinal"}), ["0.5", "-1", "10", "2"]) == (1, 0, 3, 2)
    assert resolve_grades(resolve_settings(ORDINAL), ["mild", "none", "severe"]) == (1, 0, 2)
    with pytest.raises(UsageError, match="needs the order"):
        resolve_grades(resolve_settings({"task": "ordinal"}), NAMES.tolist())
    with pytest.raises(UsageError, match="name each class once"):
        resolve_grades(resolve_settings(ORDINAL), ["mild", "none", "moderate"])
    with pytest.raises(UsageError, match="needs --task ordinal"):
        resolve_settings({"class_order": "a,b"})


def test_run_and_later_evaluation_report_same_kappa():
    data = make_graded_images(300)
    run = fedtemper.train(**QUICK | ORDINAL | {"rounds": 12, "epsilon": 0}, data=data)
    assert run.result["kappa"] == pytest.approx(
        compute_quadratic_kappa(torch.tensor(run.result["confusion"]), (1, 0, 2))
    )
    assert (
        fedtemper.evaluate(run, data=data, attacks="fgsm", progress=False)["kappa"]
        == run.result["kappa"]
        > 0.3
    )
    assert ["Quadratic weighted kappa", f"{run.result['kappa']:.3f}"] in build_probability_table(run.result)


def test_deployed_probe_scores_grades_along_one_direction(small_backbone_inputs):
    sites = {
        name: make_site_handler(make_graded_images(90, seed), f"site-{name}")
        for seed, name in enumerate(["east", "west"])
    }
    settings = ORDINAL | write_weights(CONVOLUTIONAL) | {"recipe": "probe", "attacks": "fgsm", "samples": 2}
    run = deploy(InProcessTransport(sites), **settings)
    mild, none, severe = read_tensors(run.model_file)[0]["head.weight"]
    torch.testing.assert_close(severe - mild, mild - none, atol=1e-4, rtol=1e-3)
    assert run.result["kappa"] > 0.5 and fedtemper.load_model("site-east").grades == (1, 0, 2)
