"""Held-out images whose duplicates or patients are in another site's training data."""

import csv
from pathlib import Path

import numpy as np
import pytest
from helpers import InProcessTransport, deploy, make_site_handler, make_smooth_image, read_summand, save_image
from PIL import Image
from scipy.stats import chisquare

import fedtemper
from fedtemper.config.arguments import UserCode
from fedtemper.config.settings import AttackSettings
from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
from fedtemper.deploy.coordinator.evaluate import evaluate_at_sites
from fedtemper.privacy.summand import add_summands
from fedtemper.progress import SILENT

SITE_NAMES = ("east", "north", "south")
SHORT_RUN = {"model": "mcmahan", "rounds": 1, "attacks": "fgsm", "image_size": 24}
EXACT, RESCALED, SAME_PATIENT = ({f"east/{n}.png" for n in range(n, n + 4)} for n in (60, 64, 68))


@pytest.fixture(autouse=True)
def write_manifests():
    """60 training and 40 test images for each site. Twelve of east's test images overlap north's training."""
    header, all_rows = "file,label,site,patient,split\n", []
    for site_index, site in enumerate(SITE_NAMES):
        rows = []
        for index in range(100):
            name, image_id = f"{site}/{index}.png", 100 * site_index + index
            source_id = image_id + 40
            pixels = make_smooth_image(source_id if name in EXACT | RESCALED else image_id)
            if name in RESCALED:
                pixels = np.asarray(Image.fromarray(pixels).resize((40, 40)))
            save_image(Path(name), pixels)
            patient, split = source_id if name in SAME_PATIENT else image_id, ("train", "test")[index >= 60]
            rows.append(f"{name},{index % 2},{site},P{patient},{split}\n")
        Path(f"{site}.csv").write_text(header + "".join(rows))
        all_rows += rows
    Path("all.csv").write_text(header + "".join(all_rows))


def create_sites(east_settings=None, **settings):
    overrides = {"east": east_settings or {}}
    return InProcessTransport(
        {
            name: make_site_handler(f"{name}.csv", f"site-{name}", **settings | overrides.get(name, {}))
            for name in SITE_NAMES
        }
    )


def list_unscored_files(*directories):
    scored = set()
    for directory in directories or [f"site-{name}" for name in SITE_NAMES]:
        with Path(directory, "predictions.csv").open(encoding="utf-8-sig") as file:
            scored |= {"/".join(Path(row["file"]).parts[-2:]) for row in csv.DictReader(file)}
    return {f"{site}/{index}.png" for site in SITE_NAMES for index in range(60, 100)} - scored


def test_deployment_leaves_out_same_images_as_pooled_simulation():
    deployed = deploy(create_sites(share_patient_ids=True), **SHORT_RUN)
    simulated = fedtemper.train(data="all.csv", partition="by-site", progress=False, **SHORT_RUN)
    assert list_unscored_files() == list_unscored_files(simulated.path) == EXACT | RESCALED | SAME_PATIENT
    assert deployed.result["left_out"] == simulated.result["left_out"] == 12
    assert "unchecked" not in deployed.result["warnings"]


def test_patient_ids_are_compared_only_if_all_sites_share_them():
    deploy(create_sites({"share_patient_ids": False}, share_patient_ids=True), **SHORT_RUN)
    assert list_unscored_files() == EXACT | RESCALED


def test_later_evaluation_leaves_out_same_images():
    run = deploy(create_sites(), **SHORT_RUN)
    exchange = RequestDispatcher(create_sites(), SILENT)
    result = evaluate_at_sites(run, AttackSettings(attacks="fgsm"), UserCode(), exchange, WaitPolicy())
    assert (result["samples"]["natural"], result["left_out"]) == (112, 8)
    assert "unchecked" not in result["warnings"]


@pytest.mark.parametrize(
    ("run_settings", "site_settings"),
    [
        ({"dp_epsilon": 3}, {}),
        ({"secure_sum": False}, {"allow_plain": True}),
        ({}, {"east_settings": {"duplicate_check": False}}),
    ],
)
def test_result_is_unchecked_if_check_cannot_run(run_settings, site_settings):
    run = deploy(transport := create_sites(**site_settings), **SHORT_RUN, **run_settings)
    assert "unchecked" in run.result["warnings"]
    assert "unchecked" in fedtemper.Run("site-north").result["warnings"]
    assert any(request.kind == "pool" for _, request, _ in transport.transcript) == (not run_settings)


def test_summed_filter_is_uniform_noise_to_coordinator():
    deploy(transport := create_sites(), **SHORT_RUN)
    total = add_summands(
        read_summand(reply) for _, request, reply in transport.transcript if request.kind == "pool"
    )
    assert total.decode_numbers(3) == []  # the masks cancel
    assert chisquare(np.bincount(total.words.view(np.uint8))).pvalue > 1e-9


def test_site_whose_test_images_are_all_duplicates_holds_out_others():
    rows = Path("east.csv").read_text().splitlines(keepends=True)
    Path("east.csv").write_text("".join(rows[:69]))
    deploy(create_sites(), **SHORT_RUN)
    result = fedtemper.Run("site-east").result
    assert (result["samples"]["natural"], result["left_out"]) == (
        10,
        8,
    )  # a fifth of those outside the validation split
