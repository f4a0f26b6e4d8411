import foolbox
import numpy as np
import pytest
import torch
from helpers import QUICK, load_test_data, make_counts, make_linear_model, make_random_image
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import nn

import fedtemper
from fedtemper.attacks.auto import AutoAttackStage, get_attack_suite
from fedtemper.evaluation.result import has_collapsed
from fedtemper.metrics.counts import WeightedAccuracy
from fedtemper.metrics.statistics import estimate_auroc, estimate_balanced_accuracy, estimate_proportion
from fedtemper.seeding import create_generator


def evaluate(model, **settings):
    return fedtemper.evaluate(model, **{"data": "digits", "samples": 60, "progress": False, **settings})


class Wrapped(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


@pytest.mark.parametrize(("hits", "total"), [(0, 20), (7, 20), (990, 1000)])
def test_proportion_interval_matches_wilson(hits, total):
    expected = binomtest(hits, total).proportion_ci(method="wilson")
    assert estimate_proportion(WeightedAccuracy.from_mask(torch.arange(total) < hits))[
        "interval"
    ] == pytest.approx(list(expected), abs=1e-6)


def test_balanced_accuracy_and_auroc_match_scikit_learn():
    labels, predictions = torch.randint(3, (2, 200), generator=create_generator(0))
    assert estimate_balanced_accuracy(
        [WeightedAccuracy.from_mask(predictions[labels == n] == n) for n in range(3)]
    )["value"] == pytest.approx(balanced_accuracy_score(labels, predictions))
    assert estimate_auroc(predictions.float(), labels == 1)["value"] == pytest.approx(
        roc_auc_score(labels == 1, predictions)
    )


def test_rare_class_is_not_mistaken_for_collapse():
    labels = (torch.arange(1000) < 5).long()
    assert not has_collapsed(make_counts(labels, labels))
    assert has_collapsed(make_counts(labels * 0, labels))


def test_intervals_count_patients_and_not_their_images():
    hits, patients = torch.arange(20) < 7, torch.arange(20)
    six_each = WeightedAccuracy.from_mask(hits.repeat(6), patients.repeat(6))
    assert estimate_proportion(six_each)["interval"] == pytest.approx(
        estimate_proportion(WeightedAccuracy.from_mask(hits))["interval"]
    )
    assert estimate_proportion(six_each)["samples"] == 120


def test_normal_model_has_no_warnings_and_consistent_metrics(digits_run):
    result = digits_run.result
    assert result["warnings"] == {}
    assert result["natural"] > 0.95
    assert 0.7 < result["robust"]["worst"] == min(result["robust"].values()) < result["natural"]
    assert np.trace(result["confusion"]) / np.sum(result["confusion"]) == result["natural"]
    assert (
        sum(row["natural"]["samples"] for row in result["per_client"]) == result["samples"]["natural"] == 359
    )
    curve = [point["value"] for point in result["epsilon_curve"]]
    assert curve == sorted(curve, reverse=True)
    assert curve[-1] < 0.05


def test_evaluating_run_or_its_module_repeats_its_result(digits_run):
    for model in (digits_run, fedtemper.load_model(digits_run)):
        again = evaluate(model, samples=400, attacks=digits_run.settings.attacks)
        assert again["robust"] == digits_run.result["robust"]


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("fgsm", foolbox.attacks.FGSM()),
        ("bim", foolbox.attacks.LinfBasicIterativeAttack(rel_stepsize=0.25, steps=20)),
        ("pgd", foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=20)),
    ],
)
def test_attacks_agree_with_foolbox_within_point(digits_run, name, peer):
    model, images = fedtemper.load_model(digits_run), load_test_data("digits").get_all_images()
    torch.manual_seed(0)
    _, _, broken = peer(
        foolbox.PyTorchModel(model, (0, 1), "cpu"), images.get_pixels(), images.labels, epsilons=0.12
    )
    first = evaluate(model, attacks=name, split="all", samples=2000, epsilon=0.12)["robust"][name]
    assert first == pytest.approx(1 - broken.float().mean().item(), abs=0.01)


@pytest.mark.parametrize("before", [lambda x: (x * 255).round() / 255, torch.Tensor.detach])
def test_gradient_masking_does_not_inflate_worst_case(digits_run, before):
    result = evaluate(
        Wrapped(fedtemper.load_model(digits_run), before), epsilon=0.3, attacks="bim", samples=20
    )
    assert {"zero-gradients", "black-box", "flat-curve"} <= result["warnings"].keys()
    assert result["robust"]["bim"] > 0.9
    assert result["robust"]["worst"] < 0.2


def test_probabilities_are_attacked_as_logits(digits_run):
    model = fedtemper.load_model(digits_run)
    result = evaluate(Wrapped(model, after=lambda z: z.softmax(1)))
    assert list(result["warnings"]) == ["probabilities"]
    assert result["robust"] == pytest.approx(evaluate(model)["robust"], abs=0.02)


def test_random_model_is_flagged(digits_run):
    noisy = Wrapped(fedtemper.load_model(digits_run), lambda x: x + 0.01 * torch.randn_like(x))
    assert "random" in evaluate(noisy, attacks="fgsm")["warnings"]


def test_constant_predictor_is_collapsed():
    result = evaluate(Wrapped(make_linear_model(10), after=lambda z: 0 * z + torch.arange(10)))
    assert result["collapsed"]
    assert result["balanced"] == pytest.approx(0.1)


def make_self_labeled_data(model, count):
    images = torch.from_numpy(make_random_image(0, (count, 1, 8, 8))) / 255
    model[1].bias.data -= model(images).mean(0).detach()
    return images, model(images).argmax(1)


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_autoattack_runs_for_few_classes_and_says_which_parts(classes, monkeypatch):
    model = make_linear_model(classes)
    monkeypatch.setattr(
        AutoAttackStage.__init__, "__defaults__", (None, 50)
    )  # Square's 5,000 queries take a while
    state = torch.get_rng_state()
    result = evaluate(
        model, data=make_self_labeled_data(model, 30), split="all", epsilon=0.01, attacks="cw,autoattack"
    )
    assert 0 < result["robust"]["autoattack"] <= result["robust"]["cw"] < 1
    assert (result["attack_labels"]["autoattack"] == "AutoAttack") == (classes == 5)
    assert torch.equal(torch.get_rng_state(), state)


def test_autoattack_suite_has_all_stages():
    stages = get_attack_suite("autoattack", 10)[1]
    assert stages == [AutoAttackStage(name, None, 5000) for name in ("apgd-ce", "apgd-t", "fab-t", "square")]


def test_interrupted_autoattack_resumes_from_its_last_batch(monkeypatch):
    model, calls = make_linear_model(2), []

    def survivors(stage, _model, _images, labels, *_):
        calls.append(stage.name)
        if calls == ["apgd-ce", "fab-t"]:
            raise KeyboardInterrupt
        return torch.arange(len(labels)) > 0

    monkeypatch.setattr(AutoAttackStage, "compute_robust_mask", survivors)
    options = {"data": make_self_labeled_data(model, 20), "split": "all", "attacks": "autoattack"}
    with pytest.raises(KeyboardInterrupt):
        evaluate(model, **options)
    assert evaluate(model, **options)["robust"]["autoattack"] == 17 / 20
    assert calls[:4] == ["apgd-ce", "fab-t", "fab-t", "square"]


def test_two_classes_get_exact_auroc_under_attack():
    model = make_linear_model(2)
    images, labels = make_self_labeled_data(model, 60)
    images = images.clamp(0.1, 0.9).mul(255).round() / 255
    row = evaluate(model, data=(images, labels), split="all", epsilon=0.03)["per_class"][1]
    reach = 0.03 * (model[1].weight[1] - model[1].weight[0]).abs().sum()
    scores = (model(images).diff()[:, 0] - reach * (2 * labels - 1)).detach()
    assert row["robust_auroc"]["value"] == pytest.approx(roc_auc_score(labels, scores))
    assert row["robust_specificity"]["value"] == pytest.approx(
        (scores[labels == 0] < 0).float().mean().item()
    )


def test_on_other_data_classes_match_by_name_and_training_images_are_left_out(digits_run):
    digits = load_test_data("digits")
    images = digits.get_all_images()
    images = images.take(images.labels >= 7)
    result = evaluate(digits_run, data=(images.get_stored(), images.labels), attacks="fgsm")
    assert result["samples"]["natural"] == (digits.test.labels >= 7).sum()
    assert result["natural"] > 0.9


def test_runs_training_images_never_count_as_held_out(digits_run):
    assert evaluate(digits_run, split="all", attacks="fgsm")["samples"]["natural"] == 359


def test_other_arrays_are_scored_whole_whatever_sample_run_trained_on():
    images = load_test_data("digits").images
    local, other = (images.take(part) for part in torch.arange(1000).chunk(2))
    run = fedtemper.train(**QUICK, data=(local.get_stored(), local.labels), train_samples=140)
    result = evaluate(run, data=(other.get_stored(), other.labels), attacks="fgsm", near_copies=False)
    assert result["samples"]["natural"] == 500
