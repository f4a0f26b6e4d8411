"""The closed-form and the private head, on synthetic features."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import make_images
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fedtemper.federation.head.encoding import HeadEncoding
from fedtemper.federation.head.solver import fit_closed_form_head, fit_private_head
from fedtemper.federation.head.statistics import HeadLayout, HeadQuery, compute_statistic
from fedtemper.federation.optimizers.adam import FinetuningAdam
from fedtemper.privacy.summand import add_summands

WIDTH = 12


def make_features(count, seed=0, signal=0.3):
    rng = torch.Generator().manual_seed(seed)
    labels = torch.randint(5, (count,), generator=rng) % 3
    noise = torch.randn(count, WIDTH, generator=rng) * torch.linspace(0.05, 0.3, WIDTH)
    return F.normalize(1 + noise + signal * F.one_hot(labels, WIDTH)), labels


def compute_logits(head, features):
    return F.linear((features.to(head.center.dtype) - head.center) * head.scale, head.weight, head.bias)


def fit_on_sites(features, labels, site_of_image):
    layout, encoding = HeadLayout(3, [WIDTH]), HeadEncoding.from_sizes(len(labels), 3, None)

    def sum_statistic(query):
        masks = [site_of_image == site for site in site_of_image.unique()]
        values = [
            compute_statistic(layout, query, make_images(labels[m].tolist()), [features[m]]) for m in masks
        ]
        return encoding.decode(add_summands(map(encoding.encode, values)))

    return fit_closed_form_head(layout, sum_statistic, has_validation=False)


def test_head_matches_scikit_learn_lda():
    features, labels = make_features(300)
    head = fit_on_sites(features, labels, torch.zeros(300))
    expected = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=head.shrinkage).fit(
        features.double(), labels
    )
    prior = torch.tensor(expected.priors_).log()
    actual_scores = 2 * (compute_logits(head, features) - prior)  # without validation, the logit scale is 0.5
    expected_scores = torch.tensor(expected.decision_function(features.double())) - prior
    torch.testing.assert_close(actual_scores.diff(dim=1), expected_scores.diff(dim=1), atol=0.02, rtol=0)


def test_head_is_same_for_any_partition():
    features, labels = make_features(300)
    pooled, one_class_each = (fit_on_sites(features, labels, sites) for sites in (torch.zeros(300), labels))
    torch.testing.assert_close(
        compute_logits(pooled, features), compute_logits(one_class_each, features), atol=0.01, rtol=0
    )


@pytest.mark.parametrize("signals", [(0.3, 0), (0, 0.3)])
def test_validation_chooses_informative_depth(signals):
    layout = HeadLayout(3, [WIDTH, WIDTH])

    def sum_statistic(query):
        depths = [make_features(200, int(query.split == "validation"), signal) for signal in signals]
        layout.validate_query(query)
        return compute_statistic(
            layout, query, make_images(depths[0][1].tolist()), [item[0] for item in depths]
        )

    assert signals[fit_closed_form_head(layout, sum_statistic, has_validation=True).depth_index] == 0.3


def test_private_head_learns_despite_noise():
    (features, labels), layout = make_features(600), HeadLayout(3, [WIDTH], private_rounds=16)
    rng = torch.Generator().manual_seed(0)

    def sum_statistic(query):
        layout.validate_query(query)
        total = compute_statistic(layout, query, make_images(labels.tolist()), [features])
        return total + 6 * torch.randn(len(total), generator=rng)

    test_features, test_labels = make_features(600, seed=1)
    predictions = compute_logits(fit_private_head(layout, sum_statistic, 600), test_features).argmax(1)
    assert (predictions == test_labels).float().mean() > 0.85


@given(
    st.sampled_from(["mean", "radius", "gradient"]), st.sampled_from([0, 1e-3, 1, 1e30]), st.integers(0, 100)
)
def test_one_patient_changes_private_statistic_by_at_most_one(statistic, magnitude, seed):
    (features, labels), layout = make_features(12, seed), HeadLayout(3, [WIDTH], private_rounds=16)
    rng = torch.Generator().manual_seed(seed)
    tensors = {
        name: magnitude * torch.randn(shape, generator=rng)
        for name, shape in layout.get_shapes(statistic).items()
    }
    images = replace(make_images(labels.tolist()), patient_of_row=torch.tensor([0, 0, 1, 2, 2, 2] + [3] * 6))
    with_patient, without_patient = (
        compute_statistic(layout, HeadQuery(0, statistic, tensors), images.take(rows), [features[rows]])
        for rows in (torch.arange(12), torch.arange(6))
    )
    assert (with_patient - without_patient).norm() <= 1 + 1e-9


def test_finetuning_adam_is_not_slowed_by_large_first_gradient():
    optimizer, gradient = FinetuningAdam(torch.tensor([1, 0.1])), torch.tensor([0.6, 0.8])
    state = optimizer.update(gradient, 1000 * gradient, optimizer.init(gradient), 1)[1]
    torch.testing.assert_close(optimizer.update(gradient, gradient, state, 2)[0], torch.tensor([1, 0.1]))
