"""`coordinator evaluate` at sites that made their own splits."""

from pathlib import Path

import numpy as np
import pytest
from helpers import InProcessTransport, deploy, make_random_image, make_site_handler

from fedtemper.config.arguments import UserCode
from fedtemper.config.settings import AttackSettings
from fedtemper.data.dataset import Split
from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
from fedtemper.deploy.coordinator.evaluate import evaluate_at_sites
from fedtemper.deploy.coordinator.federated_evaluator import NoMetricsError, _find_exposed_sites
from fedtemper.deploy.site.pooling import PoolingSite
from fedtemper.progress import SILENT

SITE_NAMES = ("east", "north", "south")
SHORT_RUN = {"model": "tempernet-small", "rounds": 1, "attacks": "fgsm", "samples": 150}


def create_sites(prefix="site", names=SITE_NAMES, sharing=(), image_count=304, **settings):
    labels = np.arange(image_count) < 102  # stratification holds out 20 + 40 of 304, and 61 are announced
    return InProcessTransport(
        {
            name: make_site_handler(
                (make_random_image(seed, (image_count, 8, 8)), labels),
                f"{prefix}-{name}",
                share_figures=name in sharing,
                **settings,
            )
            for seed, name in enumerate(names)
        }
    )


def evaluate(run, transport):
    settings = AttackSettings(attacks="fgsm", samples=150)
    return evaluate_at_sites(run, settings, UserCode(), RequestDispatcher(transport, SILENT), WaitPolicy())


def test_evaluation_repeats_samples_of_run():
    run = deploy(create_sites(sharing=SITE_NAMES), **SHORT_RUN)
    assert run.info["held_out"]["east"]["test"] == 61
    assert [row["natural"]["samples"] for row in run.result["per_client"]] == [60] * 3
    assert (
        evaluate(run, create_sites())["samples"] == run.result["samples"] == {"natural": 180, "robust": 147}
    )


def test_evaluation_leaves_out_units_of_later_private_run():
    run = deploy(create_sites(test_fraction=0.4), **SHORT_RUN)
    deploy(create_sites("private", test_fraction=0.1), "private", **SHORT_RUN, dp_epsilon=3)
    private_splits = map(Split.load, Path().glob("private-*/split.safetensors"))
    result = evaluate(run, create_sites(test_fraction=0.4))
    assert result["samples"]["natural"] == sum(len(split.test) for split in private_splits)


def get_client_sample_counts(result):
    return [row["natural"]["samples"] if row["natural"] else 0 for row in result["per_client"]]


def test_metrics_shared_in_separate_evaluations_do_not_reveal_last_site():
    run = deploy(create_sites(sharing={"east"}), **SHORT_RUN)
    assert get_client_sample_counts(run.result) == [60, 0, 0]
    result = evaluate(run, create_sites(sharing={"north"}))
    assert get_client_sample_counts(result) == [0, 0, 0]


def test_single_site_evaluation_does_not_reveal_revoked_site():
    run = deploy(create_sites(names=("east", "north"), sharing={"east"}), **SHORT_RUN)
    with pytest.raises(NoMetricsError, match="reveal another site's"):
        evaluate(run, create_sites(names=("east",), sharing={"east"}))


def test_few_added_images_do_not_reveal_new_site():
    run = deploy(create_sites(), **SHORT_RUN)
    result = evaluate(run, create_sites(names=(*SITE_NAMES, "west"), image_count=306))
    assert "leave out west" in result["warnings"]["sites"]


@pytest.mark.parametrize(
    ("group", "cohorts", "known_sites", "expected"),
    [
        ("ABCDEFG", ["ABC", "DEF"], "", "G"),
        ("ABCDE", ["ABC"], "D", "E"),
        ("ABC", ["ABCD"], "", "D"),
        ("ABCDE", ["ABC"], "", ""),
        ("DEF", ["ABC"], "", ""),
    ],
)
def test_site_is_exposed_if_it_alone_distinguishes_sums(group, cohorts, known_sites, expected):
    assert _find_exposed_sites(set(group), list(map(dict.fromkeys, cohorts)), set(known_sites)) == set(
        expected
    )


def test_corrected_labels_of_one_site_are_not_summed_again():
    def create_labelled_sites(east_positive_count):
        transport = create_sites()
        images, labels = make_random_image(0, (304, 8, 8)), np.arange(304) % 100 < east_positive_count
        data = {"train": (images[:250], np.arange(250) % 2 == 0), "test": (images[250:], labels[250:])}
        transport.handlers["east"] = make_site_handler(data, "site-east")
        return transport

    run = deploy(create_labelled_sites(70), **SHORT_RUN)
    with pytest.raises(NoMetricsError):
        evaluate(run, create_labelled_sites(71))


def test_evaluation_of_private_model_sends_no_duplicate_filter(monkeypatch):
    run = deploy(create_sites(), **SHORT_RUN, dp_epsilon=3)
    monkeypatch.setattr(PoolingSite, "build_words", lambda _: pytest.fail("The filter was built."))
    assert "unchecked" in evaluate(run, create_sites())["warnings"]
