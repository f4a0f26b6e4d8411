import threading

import pytest
import torch
from helpers import (
    FORMAT,
    QUICK,
    Federation,
    load_test_data,
    make_batch_norm_model,
    make_images,
    make_linear_model,
    make_random_image,
    make_spec,
)

import fedtemper
from fedtemper.data.dataset import Images
from fedtemper.federation.client import ClientData
from fedtemper.models import dcgan
from fedtemper.models.build import build_network
from fedtemper.synthesis import stage
from fedtemper.synthesis.amounts import choose_synthetic_counts
from fedtemper.synthesis.gan import Gan
from fedtemper.synthesis.quality import GanQuality, assess_quality
from fedtemper.tensors import read_tensors

SCARCE = {
    "partition": "one-class",
    "clients": 10,
    "scarce_clients": 2,
    "scarce_fraction": 0.3,
    "gan_epochs": 150,
}


def create_gan(shape=(1, 8, 8)):
    return Gan(shape, 10, 0, torch.device("cpu"), "float32")


def train(gan, images, epochs):
    return list(gan.train(images, epochs, threading.Event()))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, [0, 0, 90, 0]),
        ({"synthetic_share": 0.1}, [0, 0, 27, 0]),
        ({"synthesis_clients": "all"}, [50, 50, 90, 40]),
        ({"synthesis": "none"}, [0, 0, 0, 0]),
    ],
)
def test_synthetic_counts_follow_settings(given, expected):
    assert (
        choose_synthetic_counts([100, 100, 10, 60], make_spec(**{"synthesis": "pooled", **given}).synthesis)
        == expected
    )


def test_conditional_gan_generates_requested_class(digits_run):
    images = load_test_data("digits").train
    images, gan = images.take(images.labels < 3), create_gan()
    train(gan, images, 60)
    generated = gan.sample(images, 200)
    results = fedtemper.load_model(digits_run)(generated.get_pixels()).argmax(1)
    assert (results == generated.labels).float().mean() > 0.9
    assert (
        assess_quality(
            generated, images.take(torch.arange(50, len(images))), images.take(torch.arange(50))
        ).verdict
        == "good"
    )


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 20, 36), (3, 64, 64)])
def test_restored_gan_resumes_exactly(shape):
    images = Images.from_store(
        torch.from_numpy(make_random_image(0, (12, *shape[1:], shape[0]))), torch.arange(12) % 2
    )
    first, second = create_gan(shape), create_gan(shape)
    train(first, images, 1)
    second.load_state_dict({name: value.clone() for name, value in first.state_dict().items()})
    assert train(first, images, 2) == train(second, images, 2) == [2]
    assert torch.equal(first.sample(images, 5).store, second.sample(images, 5).store)
    assert first.sample(images, 5).get_pixels().shape == (5, *shape)


def test_quality_detects_copying_collapse_and_divergence():
    images = load_test_data("digits").train
    trained_on, held_out, fresh = (images.take(part) for part in torch.arange(900).chunk(3))
    one_image = fresh.take(torch.zeros(300, dtype=torch.long))
    verdicts = [
        assess_quality(g, trained_on, held_out).verdict
        for g in (fresh, trained_on, one_image, make_images([0] * 300))
    ]
    assert verdicts == ["good", "copying", "collapsed", "diverged"]


@pytest.mark.parametrize("aggregator", ["gradient", "fedavg", "scaffold"])
@pytest.mark.parametrize("synthesis", ["pooled", "ensemble"])
def test_client_sends_same_keys_and_sizes_with_synthesis(aggregator, synthesis):
    def sent(data, synthesis):
        federation = Federation(make_batch_norm_model(), [data], aggregator=aggregator, synthesis=synthesis)
        (plan,) = federation.server.planner.plan_round(1, 0)
        reply, _ = federation.clients[0].update(federation.model, federation.start.broadcast, plan, {})
        return {name: (value.shape, value.dtype) for name, value in reply.update.items()}, vars(
            reply.metrics
        ).keys()

    real = make_images([0, 1, 2])
    assert sent(ClientData(real, make_images([1] * 9, 1)), synthesis) == sent(ClientData(real), "none")


def test_every_discriminator_starts_from_global_trunk():
    weights = build_network("dcgan", FORMAT, 3, seed=0).state_dict()
    trunk = create_gan().get_trunk()
    torch.testing.assert_close(trunk, {name: value for name, value in weights.items() if "trunk" in name})


def test_round_zero_averages_trunks_and_keeps_servers_head():
    network, real = dcgan.build_classifier((1, 8, 8), 3), make_images([0, 1])
    trunks = [
        {k: torch.full_like(v, fill) for k, v in network.state_dict().items() if "trunk" in k}
        for fill in (1, 5)
    ]
    clients = [
        ClientData(real, make_images([0] * 10), trunks[0]),
        ClientData(real),
        ClientData(real, real),  # its GAN was unfit
        ClientData(real, real, trunks[1]),
    ]
    federation = Federation(network, clients)
    federation.model.flat.load(
        federation.server.start_from_trunks(federation.start, federation.engine).broadcast
    )
    for parameter in federation.model.network.trunk.parameters():
        torch.testing.assert_close(parameter, torch.full_like(parameter, 2))
    assert torch.equal(federation.model.network.head.weight, network.head.weight)


def test_gan_is_trained_once_and_its_images_stay_out_of_evaluation(monkeypatch):
    options = QUICK | SCARCE | {"model": "dcgan", "validation": 0.1}
    run = fedtemper.train(**options, recipe="gan-ensemble")
    gans = read_tensors(run.synthesis_file)[1]
    assert [gan["used"] > 50 for gan in gans] == [True, True]
    assert "Synthetic images" in fedtemper.write_report(run).read_text()
    digits = load_test_data("digits", validation=0.1)
    assert (run.result["samples"]["natural"], run.metrics()[-1]["natural_images"]) == (
        359,
        len(digits.validation),
    )

    monkeypatch.setattr(Gan, "_step", None)
    again = fedtemper.train(**options, recipe="gan-pooled")
    assert read_tensors(again.synthesis_file)[1] == gans
    client = int(gans[0]["name"].split()[1])
    ensemble, images = fedtemper.local_ensemble(run, client), digits.test.get_pixels()
    fraction = gans[0]["real"] / (gans[0]["real"] + gans[0]["used"])
    real, synthetic = (member(images).softmax(1) for member in ensemble.members)
    torch.testing.assert_close(ensemble(images).exp(), fraction * real + (1 - fraction) * synthetic)


def test_client_whose_gan_collapsed_repeats_its_images_and_user_is_told(monkeypatch, capsys):
    monkeypatch.setattr(stage, "assess_quality", lambda *_: GanQuality("collapsed", 0, 1))
    options = (
        QUICK
        | SCARCE
        | {"recipe": "gear", "attack_steps": 1, "gan_epochs": 1, "model": make_linear_model(10), "threads": 1}
    )
    run = fedtemper.train(**options | {"progress": True}, synthesis="pooled")
    assert capsys.readouterr().err.count("is not used (collapsed)") == 2
    repeated = fedtemper.train(**options, synthesis="repeat")
    assert run.model_file.read_bytes() == repeated.model_file.read_bytes()
    assert "repeats of the real ones" in fedtemper.write_report(run).read_text()
