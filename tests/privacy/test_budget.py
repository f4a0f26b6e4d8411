"""A site's privacy budget over several runs, and the units that it protects."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import InProcessTransport, deploy, make_random_image, make_site_handler, save_image
from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent

from fedtemper.data.dataset import Split
from fedtemper.deploy.protocol import RequestRejectedError, Train
from fedtemper.privacy.accounting import SampledGaussian, compute_dp_epsilon
from fedtemper.privacy.budget import BudgetExceededError, PrivacyBudget

PLANNED = SampledGaussian(sampling_rate=0.1, noise_multiplier=3, rounds=10)
PRIVATE_RUN = {"model": "tempernet-small", "dp_epsilon": 2, "rounds": 1, "attacks": "fgsm", "samples": 6}


def test_runs_are_admitted_by_renyi_filter_of_one_order():
    budget, run_count = PrivacyBudget(path := Path("spent.json"), max_epsilon=1), 0
    with pytest.raises(BudgetExceededError):
        for run_count in range(100):
            for _ in range(PLANNED.rounds):
                budget.spend_round(str(run_count), PLANNED)
    order = [json.loads(path.read_text())["renyi_order"]]

    def compute_epsilon(count):
        rdp = compute_rdp(q=0.1, noise_multiplier=3, steps=10 * count, orders=order)
        return get_privacy_spent(orders=order, rdp=rdp, delta=1e-5)[0]

    assert compute_epsilon(run_count) <= 1 < compute_epsilon(run_count + 1)
    assert budget.compute_spent_epsilon() == pytest.approx(compute_epsilon(run_count), rel=1e-3)


def test_first_run_that_uses_whole_budget_is_charged_in_full():
    budget = PrivacyBudget(Path("spent.json"), max_epsilon=1.001 * compute_dp_epsilon((PLANNED,), 1e-5))
    budget.spend_round("first", PLANNED)
    with pytest.raises(BudgetExceededError):
        budget.approve("second", SampledGaussian(0.01, 50, 1))
    for _ in range(PLANNED.rounds - 1):
        budget.spend_round("first", PLANNED)
    with pytest.raises(BudgetExceededError):
        budget.spend_round("first", PLANNED)


def test_unversioned_budget_file_keeps_its_spending():
    (path := Path("spent.json")).write_text(json.dumps({"first 0.1 3": PLANNED._asdict()}))
    assert PrivacyBudget(path, 9).compute_spent_epsilon() == compute_dp_epsilon((PLANNED,), 1e-5)
    PrivacyBudget(path, 9).spend_round("second", PLANNED)
    assert [run["rounds"] for run in json.loads(path.read_text())["runs"].values()] == [10, 1]


def create_sites(prefix, get_data):
    names = ("east", "north", "south")
    return InProcessTransport(
        {name: make_site_handler(get_data(name), f"{prefix}-{name}", max_dp_epsilon=9) for name in names}
    )


def test_trained_image_is_not_held_out_under_another_window():
    def create_data(name):
        return np.random.default_rng(ord(name[0])).random((200, 8, 8), np.float32), np.arange(200) % 2

    deploy(create_sites("first", create_data), "first", **PRIVATE_RUN)
    deploy(create_sites("second", create_data), "second", **PRIVATE_RUN, window="0,0.9")
    first, second = (Split.load(Path(f"{prefix}-east/split.safetensors")) for prefix in ("first", "second"))
    assert len(second.test) > 30 and not set(first.train) & set(second.test)


def test_trained_patient_is_not_held_out_after_another_visit():
    tested_patients = []
    for visit in range(2):
        for index in range(300):
            site, patient = ("east", "north", "south")[index % 3], index // 3
            save_image(
                Path(site, "ab"[patient % 2], f"patient{patient}_{visit}.png"),
                make_random_image(300 * visit + index),
            )
        deploy(create_sites(f"visit{visit}", str), f"run{visit}", **PRIVATE_RUN)
        rows = Path(f"visit{visit}-east/predictions.csv").read_text().splitlines()[1:]
        tested_patients.append({Path(row.split(",")[0]).stem.partition("_")[0] for row in rows})
    assert len(tested_patients[1]) == 20 and tested_patients[1] <= tested_patients[0]


def test_site_rejects_changed_privacy_settings_even_after_restart():
    def create_data(name):
        return make_random_image(ord(name[0]), (60, 8, 8)), np.arange(60) % 2

    deploy(transport := create_sites("site", create_data), **PRIVATE_RUN)
    message = next(
        request for site, request, _ in transport.transcript if (site, request.kind) == ("east", "train")
    )
    message.body["agreement"]["spec"]["privacy"]["noise_multiplier"] *= 2
    for sites in (transport, create_sites("site", create_data)):
        with pytest.raises(RequestRejectedError, match="changed this run's settings"):
            sites.handlers["east"].handle_request(Train(**message.body), message.payload.tensors)
