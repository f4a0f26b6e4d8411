"""The guarantee, piece by piece: clipping, sensitivity, noise, accounting, and an audit of the whole."""

import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    FORMAT,
    InProcessTransport,
    deploy,
    load_test_data,
    make_dicom,
    make_images,
    make_linear_model,
    make_random_image,
    make_site_handler,
    make_spec,
    save_dicom,
    write_study,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from scipy.stats import beta, kstest, norm
from torch import nn
from torchvision.ops import StochasticDepth

import fedtemper
from fedtemper import UsageError
from fedtemper.attacks.threat import ThreatModel
from fedtemper.cli import main
from fedtemper.config.resolved import PrivacyConfig
from fedtemper.deploy.protocol import REQUESTS, Describe, RequestRejectedError
from fedtemper.federation.algorithms import load_algorithm_class
from fedtemper.federation.client import Client, ClientData
from fedtemper.federation.messages import RoundPlan
from fedtemper.federation.private import estimator
from fedtemper.federation.private.check import raise_if_stateful, supports_batched_clipping
from fedtemper.federation.private.clipping import add_clipped_gradients
from fedtemper.federation.private.layers import list_layers
from fedtemper.federation.private.whitening import WHITENERS, Whitening, unwhiten_step
from fedtemper.methods.base import load_method_class
from fedtemper.models import tempernet
from fedtemper.models.profile import profile_model
from fedtemper.privacy.randomness import Randomness
from fedtemper.seeding import create_generator
from fedtemper.tensors import select_by_prefix
from fedtemper.workflows.experiment import Experiment

QUICK = {"rounds": 3, "attacks": "fgsm", "samples": 8, "progress": False, "dp_epsilon": 2}
CONFIG = PrivacyConfig(
    epsilon=1, delta=1e-5, unit="image", units=100, rounds=1, sampling_rate=0.5, noise_multiplier=2
)


def make_mixed_network():
    return nn.Sequential(
        nn.Conv2d(1, 40, 3, stride=2, padding=2, dilation=2),
        nn.ReLU(inplace=True),
        nn.Conv2d(40, 40, 3, padding=1, groups=4),
        nn.GroupNorm(2, 40),
        nn.Conv2d(40, 48, 3, bias=False),
        nn.Flatten(2),
        nn.Linear(4, 4),
        nn.Flatten(),
        nn.LayerNorm(192),
        nn.Linear(192, 3),
    )


def make_trainer(network, method="pgd", **overrides):
    torch.manual_seed(0)
    spec = make_spec(method=method, augment="none", **overrides)
    trainer = Experiment(
        spec, network, profile_model(network, FORMAT, 3), load_method_class(method)
    ).create_trainer()
    trainer.flat.parameters += 0.05 * torch.randn(len(trainer.flat.parameters))
    return trainer


def make_whiteners(trainer):
    return select_by_prefix(WHITENERS, Whitening(trainer, FORMAT)(trainer.flat.copy_weights(), 1))


@pytest.mark.parametrize("build", [make_mixed_network, lambda: tempernet.build_grey((1, 8, 8), 3)])
@pytest.mark.parametrize("norm", [0.01, 1e9])
def test_clipped_gradients_agree_with_loop_over_single_images(build, norm):
    trainer, images = make_trainer(build()), make_images([0, 1, 2, 1, 0])

    def loss(index):  # two passes, as under TRADES
        pixels, labels = images.get_pixels(index), images.labels[index]
        return sum(
            nn.functional.cross_entropy(trainer.compute_logits(x), labels, reduction="sum")
            for x in (pixels, 1 - pixels)
        )

    actual, expected = torch.zeros(2, len(trainer.flat.parameters))
    add_clipped_gradients(actual, list_layers(trainer.flat), lambda: loss(slice(None)), {}, norm)
    for number in range(len(images)):
        trainer.flat.gradient.zero_()
        loss(slice(number, number + 1)).backward()
        expected += trainer.flat.gradient * min(1, norm / trainer.flat.gradient.norm())
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_whitening_is_change_of_coordinates_that_server_undoes():
    trainer = make_trainer(make_mixed_network())
    whiteners = make_whiteners(trainer)
    for layer, shape in zip(list_layers(trainer.flat)[:4:3], ((2, 1, 8, 8), (2, 40, 4, 4)), strict=True):
        inputs, whitener = torch.randn(shape), select_by_prefix(layer.name, whiteners)
        step = torch.randn(layer.slices["weight"].view_as_matrix(trainer.flat.parameters).shape)
        centered = layer.to_input_rows(
            inputs, {name: value for name, value in whitener.items() if name == "mean"}
        )
        torch.testing.assert_close(
            whitener["gain"] * layer.to_input_rows(inputs, whitener) @ step.flatten(1).T,
            centered @ unwhiten_step(step, whitener).flatten(1).T,
            atol=1e-3,
            rtol=1e-3,
        )


@pytest.mark.parametrize(
    "method", ["temper", "gear", "calfat", "pgd", "trades", "mart", "smoothing", "plain"]
)
@settings(max_examples=5)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=7), st.integers(0, 99))
def test_sensitivity_is_at_most_clipping_norm(method, labels, seed):
    trainer = make_trainer(tempernet.build_private((1, 8, 8), 3), method)
    whiteners, images = make_whiteners(trainer), make_images(labels, seed)
    noise = trainer.method.draw_noise(images.get_pixels(), create_generator(seed))
    trainer.method.draw_noise = lambda pixels, _: noise[: len(pixels)]  # each image keeps its own draw
    plan = RoundPlan(
        1, 0, 1, threat=ThreatModel(0.1), attack_steps=2 * trainer.method.has_adversary, step_size=0.05
    )
    with_it, without = (
        estimator.compute_clipped_sum(
            trainer, trainer.create_context(images.take(rows), plan, create_generator(0)), rows, whiteners
        )
        for rows in (torch.arange(len(labels)), torch.arange(len(labels) - 1))
    )
    assert 0 < (with_it - without).norm() <= 1 + 1e-4


def test_bfloat16_sensitivity_is_bounded_and_nonfinite_gradient_is_dropped():
    trainer, pixels = (
        make_trainer(make_mixed_network(), precision="bfloat16"),
        make_images([0, 1]).get_pixels().clone(),
    )
    pixels[1] = torch.nan
    total = torch.zeros_like(trainer.flat.parameters)
    add_clipped_gradients(
        total,
        list_layers(trainer.flat),
        lambda: trainer.compute_logits(pixels)[:, 0].sum(),
        make_whiteners(trainer),
    )
    assert float(total.norm()) == pytest.approx(1, abs=1e-4)


def test_patients_are_sampled_independently_and_once_each():
    images = replace(
        make_images([0] * 60), patient_of_row=torch.arange(60) % 20 // 2 * (torch.arange(60) < 40)
    )
    draws = [estimator.sample_units(images, 0.3, Randomness.from_seed(seed)) for seed in range(2000)]
    assert all(len(images.patients[rows].unique()) == len(rows) for rows in draws)
    sizes = np.array([len(rows) for rows in draws])
    assert (sizes.mean(), sizes.var()) == pytest.approx((10 * 0.3, 10 * 0.3 * 0.7), rel=0.1)
    assert set(torch.cat(draws).tolist()) == set(range(60))


def make_private_client(images, config, **settings):
    client_config = make_spec(**settings).client
    algorithm = load_algorithm_class(client_config.aggregator)(client_config)
    return Client(
        ClientData(images), algorithm, partial(estimator.PrivateEstimator, config, len(images), True)
    )


@pytest.mark.parametrize(
    ("settings", "probe_images"), [({"aggregator": "fedavg"}, 0), ({"class_balance": 0.5}, 0), ({}, 2)]
)
def test_private_estimator_rejects_unaccounted_use(settings, probe_images):
    trainer, plan = make_trainer(make_mixed_network()), RoundPlan(1, 0, 1, 2, probe_images=probe_images)
    client = make_private_client(make_images([0, 1]), CONFIG, **settings)
    with pytest.raises(UsageError, match="only one gradient"):
        client.update(trainer, trainer.flat.copy_weights(), plan, {})


@pytest.mark.parametrize(("planned", "group"), [(5, 5), (5, 3), (1, 1)])
def test_noise_suffices_without_any_one_client(planned, group):
    trainer, config = make_trainer(make_mixed_network()), CONFIG.model_copy(update={"sampling_rate": 1e-12})
    images, plan = make_images([0, 1]), RoundPlan(1, 0, 1, group=planned)

    def noise():
        reply, _ = make_private_client(images, config).update(trainer, trainer.flat.copy_weights(), plan, {})
        return estimator.add_missing_noise(reply, 2, config, planned, group).update["parameters"] * 2e-12

    assert kstest(sum(noise() for _ in range(max(1, group - 1))), norm(0, 2).cdf).pvalue > 1e-9


def test_secret_reseed_replaces_more_than_seed():
    rng = torch.Generator()
    Randomness.from_system_entropy().reseed(rng)
    assert not torch.rand(9, generator=torch.Generator().manual_seed(rng.initial_seed())).equal(
        torch.rand(9, generator=rng)
    )


def test_epsilon_matches_opacus_and_only_seeded_run_repeats():
    first, second = (fedtemper.train(**QUICK | {"rounds": 6}) for _ in range(2))
    record, accountant = first.result["privacy"], PRVAccountant()
    accountant.history = [(record["noise_multiplier"], record["sampling_rate"], record["rounds"])]
    assert 1.97 < record["epsilon"] <= 2
    assert accountant.get_epsilon(record["delta"]) == pytest.approx(record["epsilon"], abs=0.03)
    assert 1.5 * record["epsilon"] < record["replacement_epsilon"] < 2.5 * record["epsilon"]
    assert first.model_file.read_bytes() != second.model_file.read_bytes()
    assert all(line["loss"] is None for line in first.metrics())
    assert (
        "differentially private for each training image, at DP epsilon 2 "
        in fedtemper.write_report(first).read_text()
    )
    assert any("will not learn" in note for note in first.info["notes"])
    seeded = [fedtemper.train(**QUICK, dp_seeded=True) for _ in range(2)]
    assert seeded[0].model_file.read_bytes() == seeded[1].model_file.read_bytes()
    assert (
        seeded[0].result["privacy"]["epsilon"] is None
        and "NOT private" in fedtemper.write_report(seeded[0]).read_text()
    )


def test_unit_is_patient_where_patients_are_known():
    run = fedtemper.train(**QUICK, data=write_study(range(120)), clients=3, partition="iid")
    assert (run.result["privacy"]["unit"], run.info["privacy"]["units"]) == (
        "patient",
        120 - run.result["patients"],
    )
    with pytest.raises(UsageError, match="would not protect them"):
        fedtemper.train(**QUICK, data="study/labels.csv", clients=3, partition="iid", init=run)


def test_duplicate_images_do_not_merge_privacy_units():
    table = Path(write_study(range(60)))
    table.write_text(table.read_text() + "".join(f"\ncopy{n}.png,0,P99" for n in (1, 2, 3)))
    for patient in (1, 2, 3):
        Path(f"study/copy{patient}.png").write_bytes(Path(f"study/{patient}-0.png").read_bytes())
    assert len(load_test_data(str(table)).images.patients.unique()) == 61


def test_unit_is_study_if_patient_ids_are_anonymized():
    for index in range(120):
        scan = make_dicom(
            make_random_image(index), 8, PatientID="ANONYMOUS", StudyInstanceUID=f"1.2.{1 + index // 2}"
        )
        save_dicom(f"scans/{'ab'[index // 2 % 2]}/{index}.dcm", scan)
    run = fedtemper.train(**QUICK, data="scans", clients=2, partition="iid")
    assert (run.result["privacy"]["unit"], run.info["privacy"]["units"]) == ("study", 48)
    assert "private for each training study" in fedtemper.write_report(run).read_text()


@pytest.mark.parametrize("has_noise", [True, False])
def test_audit_with_canaries_stays_below_stated_epsilon_only_with_noise(has_noise, monkeypatch):
    """In one run (Steinke, Nasr and Jagielski, 2023). A canary lights one pixel, and is trained on or not."""
    if not has_noise:
        monkeypatch.setattr(estimator, "compute_client_noise_std", lambda *_: 0)
    canaries, labels = np.eye(1024, dtype=np.uint8).reshape(-1, 32, 32) * 255, np.arange(1024) % 2
    is_in = np.random.default_rng(0).random(1024) < 0.5
    model = nn.Sequential(nn.Flatten(), nn.Linear(1024, 2, bias=False))
    nn.init.zeros_(model[1].weight)
    data = {"train": (canaries[is_in], labels[is_in]), "test": (255 - canaries[:9], labels[:9])}
    plain = {"epsilon": 0, "augment": "none", "server_optimizer": "sgd", "near_copies": False, "rounds": 12}
    run = fedtemper.train(**QUICK | plain, data=data, model=model, dp_seeded=True)
    weights = fedtemper.load_model(run, model=model).network[1].weight.detach().numpy()
    order = np.argsort((weights[1] - weights[0]) * (2 * labels - 1))
    correct = is_in[order[-200:]].sum() + (~is_in[order[:200]]).sum()
    accuracy = beta.ppf(0.05, correct, 400 - correct + 1)
    lower_bound = math.log(accuracy / (1 - accuracy))
    assert 0 < lower_bound < 2 if has_noise else lower_bound > 2


@pytest.mark.parametrize(
    ("given", "expected_message"),
    [
        ({"recipe": "gear"}, "--aggregator gradient"),
        ({"method": "naivefat"}, "--method pgd"),
        ({"adaptive_attack": True}, "--attack-steps"),
        ({"synthesis": "pooled"}, "--synthesis"),
        ({"batch_norm": "batch"}, "--batch-norm group"),
        ({"folds": 3}, "--folds"),
        ({"dp_delta": 0.01}, "whole record"),
    ],
)
def test_settings_that_break_privacy_are_rejected(given, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        fedtemper.train(**QUICK | given)
    assert not Path("runs").exists()


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0) if self.training else x


class Borrowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(64, 64)

    def forward(self, x):
        return x @ self.inner.weight


def make_network_around(layer):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), layer, make_linear_model()[1])


def make_tied_network():
    network = make_network_around(nn.Linear(64, 64))
    network[2].weight = network[1].weight
    return network


def test_layer_that_keeps_statistics_is_rejected():
    layer = nn.Sequential(
        nn.Unflatten(1, (1, 64)), nn.InstanceNorm1d(1, track_running_stats=True), nn.Flatten()
    )
    with pytest.raises(UsageError, match="statistics"):
        raise_if_stateful(make_trainer(make_network_around(layer)), FORMAT)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (make_mixed_network, True),
        (lambda: make_network_around(StochasticDepth(0.5, "row")), True),
        (lambda: make_network_around(nn.Sequential(Centred(), nn.Dropout())), False),
        (lambda: make_network_around(Borrowing()), False),
        (make_tied_network, False),
    ],
)
def test_batched_clipping_is_used_only_where_it_is_exact(build, expected):
    assert supports_batched_clipping(make_trainer(build()), FORMAT) == expected


def compute_sum(trainer, rows, in_batches):
    plan = RoundPlan(1, 0, 1)
    context = trainer.create_context(make_images([0, 1, 2, 1, 0]), plan, create_generator(0))
    return estimator.compute_clipped_sum(
        trainer, context, torch.tensor(rows), make_whiteners(trainer), in_batches
    )


def test_clipping_by_image_equals_batched_clipping_under_whitening():
    trainer = make_trainer(make_mixed_network())
    actual, expected = (compute_sum(trainer, [0, 1, 2, 3], in_batches) for in_batches in (False, True))
    assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("build", [make_tied_network, lambda: make_network_around(Centred())])
def test_clipping_by_image_bounds_sensitivity_of_any_network(build):
    trainer = make_trainer(build())
    with_image, without_image = (
        compute_sum(trainer, rows, in_batches=False) for rows in ([0, 1, 2, 3], [0, 1, 2])
    )
    assert 0 < (with_image - without_image).norm() <= 1 + 1e-5


def test_private_run_takes_tied_weights():
    model = nn.Sequential(*make_tied_network()[:3], nn.Linear(64, 10))
    run = fedtemper.train(**QUICK, model=model, train_samples=100, report=False)
    trained = fedtemper.load_model(run, model=model).network
    assert trained[1].weight is trained[2].weight and not trained[1].weight.equal(model[1].weight)


def create_sites(prefix, **local):
    digits = load_test_data("digits").images
    parts = {
        name: (digits.get_stored()[n::3], digits.labels[n::3])
        for n, name in enumerate(("east", "north", "south"))
    }
    return InProcessTransport(
        {
            name: make_site_handler(data, f"{prefix}-{name}", near_copies=False, **local)
            for name, data in parts.items()
        }
    )


def test_site_enforces_budget_across_runs():
    private = {name: value for name, value in QUICK.items() if name != "progress"}
    transport = create_sites("first", max_dp_epsilon=2.5)
    run = deploy(transport, **private)
    assert run.result["privacy"]["secure_sum"] and 1.9 < run.result["privacy"]["epsilon"] <= 2
    assert [
        entry["rounds"] for entry in json.loads(Path("east.spent.json").read_text())["runs"].values()
    ] == [3]
    assert "no other file" in fedtemper.export("first-east").with_suffix(".card.md").read_text()

    _, request, reply = next(
        item for item in reversed(transport.transcript) if item[:1] == ("east",) and item[1].kind == "train"
    )
    restarted = create_sites("first", max_dp_epsilon=2.5).handlers["east"]
    again = REQUESTS["train"](**request.body)
    assert restarted.handle_request(again, request.payload.tensors).payload.packed == reply.payload.packed
    coarse = again.model_copy(update={"exponents": [-1] * len(again.exponents)})
    with pytest.raises(RequestRejectedError, match="round the noise away"):
        restarted.handle_request(coarse, request.payload.tensors)
    with pytest.raises(RequestRejectedError, match="without noise"):
        restarted.handle_request(Describe(agreement=again.agreement, form="masked", group=again.group), {})
    with pytest.raises(RequestRejectedError, match=r"past its --max-dp-epsilon of 2\.5"):
        deploy(create_sites("second", max_dp_epsilon=2.5), "second", **private)
    for index, unprotected in enumerate(({"dp_epsilon": None}, {"dp_seeded": True})):
        with pytest.raises(RequestRejectedError, match="not a differentially private"):
            deploy(create_sites(f"plain{index}", max_dp_epsilon=99), f"plain{index}", **private | unprotected)


def test_forecast_needs_no_data(capsys):
    assert main(["privacy", "--images", "500", "--dp-epsilon", "3"]) == 0
    assert "will not learn" in capsys.readouterr().out
    assert main(["privacy", "--images", "500"]) == 2


def test_whiteners_of_another_shape_are_rejected():
    trainer, images = make_trainer(make_mixed_network()), make_images([0])
    whiteners = make_whiteners(trainer) | {"0/gain": torch.ones(20, 1, 1)}
    with pytest.raises(ValueError, match="do not fit"):
        estimator.compute_clipped_sum(
            trainer,
            trainer.create_context(images, RoundPlan(1, 0, 1), create_generator(0)),
            torch.arange(1),
            whiteners,
        )


def test_more_rounds_than_noise_was_made_for_are_rejected():
    run = fedtemper.train(**QUICK)
    run.result_file.unlink()
    run.config_file.write_text(run.config_file.read_text().replace("rounds = 3", "rounds = 9"))
    with pytest.raises(UsageError, match="noise is for 3 rounds"):
        fedtemper.resume(run, progress=False)


def test_under_budget_coordinator_cannot_make_training_images_validation_images():
    private = {name: value for name, value in QUICK.items() if name != "progress"}
    run = deploy(create_sites("site", max_dp_epsilon=9), **private, calibrate=True)
    assert not any(local["validation"] for local in run.info["held_out"].values())
