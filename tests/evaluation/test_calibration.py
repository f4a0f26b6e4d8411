"""Calibration and operating points, against scores whose true probabilities are known."""

import numpy as np
import pytest
import torch
from helpers import load_test_data, make_random_image
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fedtemper.metrics.calibration import fit_operating_point
from fedtemper.metrics.ood import OodDetector, compute_feature_statistics
from fedtemper.metrics.scores import compute_histogram_auroc, compute_score_tables, get_histogram
from fedtemper.predictive_values import compute_predictive_values
from fedtemper.report.ranking import compute_paired_difference


def make_overconfident_logits(count, prevalence=0.5, seed=0):
    """Two unit Gaussians, 2 apart, whose scores are five times their true log odds at even prevalence."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) < prevalence * count
    scores = 10 * (rng.normal(size=count) + 2 * labels - 1)
    return torch.from_numpy(np.stack([0 * scores, scores], 1)), torch.from_numpy(labels).long()


def fit_decision(logits, labels, point="auto", positive=1):
    return fit_operating_point(
        compute_score_tables(logits, labels, logits.argmax(1), is_final=False), len(labels), point, positive
    )


def predict_labels(decision, logits):
    return (decision.scale * logits + torch.tensor(decision.bias) + torch.tensor(decision.offset)).argmax(1)


def test_platt_scaling_agrees_with_logistic_regression():
    logits, labels = make_overconfident_logits(5000, prevalence=0.2)
    decision, peer = fit_decision(logits, labels), LogisticRegression(alpha=1e-9).fit(logits[:, 1:], labels)
    assert (decision.scale, decision.bias[1]) == pytest.approx(
        (peer.coef_[0, 0], peer.intercept_[0]), rel=0.02
    )


def test_temperature_is_found_and_perfect_score_asks_for_no_certainty():
    torch.manual_seed(0)
    true = 2 * torch.randn(5000, 4)
    assert fit_decision(4 * true, torch.multinomial(true.softmax(1), 1)[:, 0]).scale == pytest.approx(
        0.25, rel=0.1
    )
    labels = torch.arange(30) % 3
    perfect = 20.0 * torch.eye(3)[labels]
    assert 0.9 < (fit_decision(perfect, labels).scale * perfect).softmax(1).max() < 0.99


def test_rare_class_is_not_neglected_by_default():
    decision, (logits, labels) = (
        fit_decision(*make_overconfident_logits(2000, 0.05)),
        make_overconfident_logits(20_000, 0.05, seed=1),
    )
    actual = predict_labels(decision, logits)
    assert decision.operating_point == "balanced"
    assert [float((actual[labels == n] == n).double().mean()) for n in (0, 1)] == pytest.approx(
        [0.84] * 2, abs=0.03
    )
    assert fit_decision(*make_overconfident_logits(2000)).operating_point == "accuracy"


@pytest.mark.parametrize(
    ("point", "positive", "label"), [("sensitivity", 1, 1), ("specificity", 1, 0), ("sensitivity", 0, 0)]
)
def test_stated_level_holds_on_new_images_on_average(point, positive, label):
    logits, labels = make_overconfident_logits(20_000, seed=999)
    decisions = [
        fit_decision(*make_overconfident_logits(78, seed=seed), f"{point}=0.95", positive)
        for seed in range(100)
    ]
    rates = [
        float((predict_labels(item, logits)[labels == label] == label).double().mean()) for item in decisions
    ]
    assert np.mean(rates) == pytest.approx(0.95, abs=0.012)
    assert decisions[0].doubt is None
    assert "95% needs 19" in fit_decision(*make_overconfident_logits(20), f"{point}=0.95", positive).doubt


@given(st.integers(0, 999))
def test_histograms_give_area_under_curve(seed):
    logits, labels = make_overconfident_logits(300, 0.3, seed)
    tables = compute_score_tables(logits, labels, logits.argmax(1), is_final=True)
    areas = [compute_histogram_auroc(get_histogram(tables, label)) for label in (0, 1)]
    assert areas == pytest.approx([roc_auc_score(labels, logits[:, 1])] * 2, abs=1e-3)


def test_predictive_values_follow_bayes():
    rate = {"value": 0.9, "interval": [0.8, 0.95], "samples": 50}
    values = compute_predictive_values(rate, rate, 0.1)
    assert (values["ppv"]["value"], values["npv"]["value"]) == pytest.approx((9 / 18, 81 / 82))
    assert values["ppv"]["interval"] == pytest.approx([8 / 26, 9.5 / 14])


def test_ood_detector_flags_blank_noise_and_inverted_images():
    digits = load_test_data("digits")
    fitted = OodDetector.from_moments(compute_feature_statistics(digits.train, None))
    judge = fitted.with_threshold(compute_feature_statistics(digits.train, fitted)).is_out_of_distribution
    local, noise = digits.test.get_pixels(), torch.from_numpy(make_random_image(0, (50, 1, 8, 8))) / 255
    assert judge(local).float().mean() <= 0.05
    assert judge(torch.cat([noise, 1 - local, torch.zeros(1, 1, 8, 8), torch.ones(1, 1, 8, 8)])).all()


def test_paired_interval_covers_no_difference_and_counts_patients():
    rng, patients = np.random.default_rng(0), np.arange(400) // 8

    def outcomes(accuracy):  # a patient's images are all right or all wrong
        return {0: (rng.random(50) < accuracy)[patients].astype(float)}

    intervals = [
        compute_paired_difference(outcomes(0.8), outcomes(0.8), patients)["interval"] for _ in range(200)
    ]
    assert np.mean([low <= 0 <= high for low, high in intervals]) >= 0.93
    assert compute_paired_difference(outcomes(0.95), outcomes(0.4), patients)["interval"][0] > 0


def test_class_without_validation_images_gets_no_boost():
    labels = torch.arange(30) % 2
    decision = fit_decision(torch.eye(3)[labels], labels)
    assert (decision.operating_point, decision.offset, bool(decision.doubt)) == ("accuracy", (0, 0, 0), True)
