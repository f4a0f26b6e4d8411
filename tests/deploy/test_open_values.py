"""What a coordinator that follows the protocol can learn about one site, under the default settings."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    InProcessTransport,
    deploy,
    make_images,
    make_random_image,
    make_site_handler,
    read_summand,
)

from fedtemper.data.dataset import Split
from fedtemper.deploy.protocol import Train
from fedtemper.evaluation.per_sample import PerSampleResults
from fedtemper.evaluation.vector import CountsLayout
from fedtemper.methods.margin import Temper
from fedtemper.privacy.summand import add_summands

SITE_NAMES = ("east", "north", "south", "west", "yard")
SHORT_RUN = {"rounds": 2, "attacks": "fgsm", "samples": 32}


def create_data(image_count, class_shares, seed):
    labels = np.random.default_rng(seed).choice(len(class_shares), image_count, p=class_shares)
    labels[: len(class_shares)] = range(len(class_shares))
    return make_random_image(seed, (image_count, 8, 8)), labels


def list_open_messages(transport, site):
    """Return all that `site` sent, except for its random key and token and the masked values."""
    return [
        (
            request.kind,
            {name: value for name, value in reply.body.items() if name not in ("key", "images")},
            {name: tensor.shape for name, tensor in reply.payload.tensors.items()},
        )
        for sender, request, reply in transport.transcript
        if sender == site
    ]


@pytest.mark.parametrize("settings", [{}, {"dp_epsilon": 3}, {"aggregator": "scaffold"}], ids=str)
@pytest.mark.parametrize("class_count", [2, 10])
def test_sites_of_equal_size_send_same_open_messages(class_count, settings):
    skewed = np.r_[0.9, np.full(class_count - 1, 0.1 / (class_count - 1))]
    data = [create_data(701, fractions, seed) for seed, fractions in enumerate([skewed, skewed[::-1]])]
    data.append(create_data(701, np.full(class_count, 1 / class_count), 2))
    images, labels = data[0]
    images[500:560], labels[500:560] = images[:60], labels[:60]  # duplicates within the site
    data[1][0][:200] = data[2][0][:200]  # and across sites
    handlers = {
        name: make_site_handler(local, f"site-{name}") for name, local in zip(SITE_NAMES, data, strict=False)
    }
    deploy(transport := InProcessTransport(handlers), **SHORT_RUN, **settings)
    east, north, south = (list_open_messages(transport, name) for name in handlers)
    assert east == north == south
    assert {"hello", "train", "assess"} <= {category for category, _, _ in east}


def test_sites_of_different_sizes_hold_out_same_fractions():
    sizes = dict(zip(SITE_NAMES, (503, 2000, 6000), strict=False))
    handlers = {
        name: make_site_handler(create_data(size, [0.3, 0.7], size), f"site-{name}")
        for name, size in sizes.items()
    }
    run = deploy(InProcessTransport(handlers), **SHORT_RUN)
    splits = [Split.load(Path(f"site-{name}/split.safetensors")) for name in sizes]
    assert [len(split.validation) / len(split.test) for split in splits] == pytest.approx([0.4] * 3, abs=0.01)
    assert run.result["samples"]["natural"] == sum(len(split.test) for split in splits)


def test_summed_counts_do_not_depend_on_which_site_holds_class():
    def sum_site_counts(paired_site_labels, other_site_labels):
        paired = replace(make_images(paired_site_labels), patient_of_row=torch.arange(8) // 2)
        numbers = [
            CountsLayout(2, ("worst",), 0).to_numbers(
                PerSampleResults(
                    images, torch.zeros(8, 2), torch.arange(8), {"worst": images.labels == 0}
                ).to_counts()
            )
            for images in (paired, make_images(other_site_labels))
        ]
        return np.sum(numbers, 0)

    few, many = [0] * 6 + [1] * 2, [0] * 2 + [1] * 6
    assert sum_site_counts(few, many) == pytest.approx(sum_site_counts(many, few))


class FirstRoundDone(Exception):
    pass


def observe_first_round(class_count, site_count, monkeypatch):
    """Return round 1's summed bias gradient, its dependence on the batches' class counts, and those counts.

    The dependence uses the pooled class counts, which a real coordinator would have to guess as well.
    """
    batches, compute_loss = [], Temper.loss

    def record_batch(method, model, batch, adversarial):
        batches.append((batch.labels.numpy(), batch.class_counts.numpy(), method.logit_scale))
        return compute_loss(method, model, batch, adversarial)

    def stop_after_first_round(site, request, reply):
        if isinstance(request, Train) and request.round == 1 and batches:
            site_batches[site] = [np.concatenate([labels for labels, *_ in batches]), *batches[0][1:]]
        batches.clear()
        if isinstance(request, Train) and request.round == 2:
            raise FirstRoundDone
        return reply

    monkeypatch.setattr(Temper, "loss", record_batch)
    rng, site_batches = np.random.default_rng(10 * class_count + site_count), {}
    handlers = {
        name: make_site_handler(
            create_data(rng.integers(250, 450), rng.dirichlet(np.ones(class_count)), seed), f"site-{name}"
        )
        for seed, name in enumerate(SITE_NAMES[:site_count])
    }
    transport = InProcessTransport(handlers, stop_after_first_round)
    with suppress(FirstRoundDone):
        deploy(transport, precision="float32")  # the most revealing precision
    _, requests, replies = zip(
        *[entry for entry in transport.transcript if entry[1].body.get("round") == 1][-site_count:],
        strict=True,
    )
    request = Train(**requests[0].body)
    words = add_summands(map(read_summand, replies)).words
    gradient = words[-class_count:].view(np.int32) * 2.0 ** request.exponents[-1]

    _, pooled_counts, logit_scale = site_batches["east"]
    margins = request.agreement.spec.method.margin * (pooled_counts.min() / pooled_counts) ** 0.25
    odds = np.exp(-logit_scale * np.diag(margins))
    gradient_by_label = logit_scale * (odds / odds.sum(1, keepdims=True) - np.eye(class_count))
    counts = np.stack([np.bincount(labels, minlength=class_count) for labels, *_ in site_batches.values()])
    sizes = np.array([member.train_images for member in request.agreement.members])
    return gradient, gradient_by_label, sizes / sizes.sum() / counts.sum(1), counts


def search_class_counts(class_count, site_count, monkeypatch):
    """Return each site's counts of the most common class that fit the sum at least as well
    as the true ones.
    """
    gradient, gradient_by_label, image_weights, counts = observe_first_round(
        class_count, site_count, monkeypatch
    )
    equations = np.vstack([gradient_by_label.T, np.ones(class_count)])
    label = counts.sum(0).argmax()
    weighted_count = np.linalg.lstsq(equations, np.r_[gradient, 1])[0][label]
    # The coordinator is told the counts of all sites but three, and the search gets no harder with more.
    weighted_count -= counts[3:, label] @ image_weights[3:]
    candidates = np.array(list(product(*(range(size + 1) for size in counts[:3].sum(1)))))
    errors = np.abs(candidates @ image_weights[:3] - weighted_count)
    true_error = abs(counts[:3, label] @ image_weights[:3] - weighted_count)
    return candidates[errors <= true_error + 1e-12]


@pytest.mark.parametrize(("class_count", "site_count"), list(product([2, 3, 10], [3, 4, 5])))
def test_search_does_not_single_out_class_counts(class_count, site_count, monkeypatch):
    solutions = search_class_counts(class_count, site_count, monkeypatch)
    assert min(len(set(site_counts)) for site_counts in solutions.T) >= 8


@pytest.mark.parametrize("class_count", [2, 10])
def test_search_singles_out_class_counts_without_dither(class_count, monkeypatch):
    monkeypatch.setattr("fedtemper.federation.concealment._MAX_RELATIVE_DITHER", 0)
    assert len(search_class_counts(class_count, 3, monkeypatch)) <= 3
