"""Deployments on a pretrained backbone."""

import json
from pathlib import Path

import pytest
import timm
import torch
from backbones import CONVOLUTIONAL, make_tinted_images, write_weights
from helpers import InProcessTransport, deploy, make_site_handler, save_image

import fedtemper
from fedtemper.config.arguments import UserCode
from fedtemper.config.settings import AttackSettings
from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
from fedtemper.deploy.coordinator.evaluate import evaluate_at_sites
from fedtemper.deploy.protocol import FitHead, RequestRejectedError, Train, Transfer
from fedtemper.progress import SILENT
from fedtemper.tensors import read_tensors

pytestmark = pytest.mark.usefixtures("small_backbone_inputs")
POSITIVE_FRACTIONS = {"east": 0.2, "north": 0.5, "south": 0.8}
SHORT_RUN = {"attacks": "fgsm", "samples": 6, "report": False}


@pytest.fixture(autouse=True)
def write_site_tables():
    header, all_rows = "file,label,site,split\n", []
    for seed, (site, fraction) in enumerate(POSITIVE_FRACTIONS.items()):
        rows = []
        for index, (image, label) in enumerate(zip(*make_tinted_images(60, seed, fraction), strict=True)):
            save_image(Path(f"images/{site}{index}.png"), image)
            rows.append(
                f"images/{site}{index}.png,{label},{site},{(['train'] * 4 + ['val', 'test'])[index % 6]}\n"
            )
        Path(f"{site}.csv").write_text(header + "".join(rows))
        all_rows += rows
    Path("all.csv").write_text(header + "".join(all_rows))


def create_sites(tamper=lambda site, request, reply: reply, **settings):
    handlers = {
        name: make_site_handler(f"{name}.csv", f"site-{name}", near_copies=False, **settings)
        for name in POSITIVE_FRACTIONS
    }
    return InProcessTransport(handlers, tamper)


def count_bytes(transport, site, request_type):
    requests = [
        request for name, request, _ in transport.transcript if (name, request.kind) == (site, request_type)
    ]
    return sum(tensor.nbytes for request in requests for tensor in request.payload.tensors.values())


def test_lone_site_fits_probe_without_masks():
    site = make_site_handler(make_tinted_images(120), "site-east", allow_plain=True, test_fraction=0.3)
    run = deploy(
        InProcessTransport({"east": site}), **SHORT_RUN | write_weights(CONVOLUTIONAL), recipe="probe"
    )
    assert run.result["natural"] > 0.8


def test_site_downloads_no_pretrained_weights(monkeypatch):
    def create_model(name, pretrained=False, **arguments):
        downloads.append(pretrained)
        return original(name, pretrained, **arguments)

    settings, downloads, original = SHORT_RUN | write_weights(CONVOLUTIONAL), [], timm.create_model
    monkeypatch.setattr(timm, "create_model", create_model)
    deploy(create_sites(), **settings, recipe="probe")
    assert downloads[0] and not any(downloads[1:])  # only the coordinator's first model
    assert fedtemper.Run("site-east").settings.finetune == "none"


def test_deployed_probe_equals_simulation():
    settings, transport = SHORT_RUN | write_weights(CONVOLUTIONAL) | {"recipe": "probe"}, create_sites()
    deployed = deploy(transport, **settings)
    simulated = fedtemper.train(**settings, data="all.csv", near_copies=False, clients=2, progress=False)
    assert deployed.backbone == simulated.backbone
    for key in ("natural", "auroc", "log_loss"):
        assert deployed.result[key] == pytest.approx(simulated.result[key], abs=0.02)
    images = torch.rand(3, 3, 8, 8)
    assert fedtemper.load_model("site-east")(images).equal(fedtemper.load_model(deployed)(images))
    open_messages = [
        [
            (request.kind, reply.body | {"key": 0, "images": 0})
            for name, request, reply in transport.transcript
            if name == site
        ]
        for site in POSITIVE_FRACTIONS
    ]
    assert open_messages[0] == open_messages[1] == open_messages[2]


def test_backbone_reaches_site_once_despite_restart(monkeypatch):
    def stop_during_transfer(site, request, reply):
        if isinstance(request, Transfer) and request.offset:
            raise KeyboardInterrupt
        return reply

    monkeypatch.setattr("fedtemper.deploy.coordinator.backbone_transfer.CHUNK_BYTES", 100_000)
    settings = SHORT_RUN | write_weights(CONVOLUTIONAL) | {"finetune": "lora", "rounds": 2, "depth": 4}
    interrupted, resumed = create_sites(stop_during_transfer), create_sites()
    with pytest.raises(KeyboardInterrupt):
        deploy(interrupted, **settings)
    monkeypatch.setattr(
        "fedtemper.workflows.networks.load_timm_model", lambda *_: pytest.fail("It downloads.")
    )
    run = deploy(resumed, **settings)
    attack, evaluated = AttackSettings(attacks="fgsm", samples=6), create_sites()
    result = evaluate_at_sites(run, attack, UserCode(), RequestDispatcher(evaluated, SILENT), WaitPolicy())
    assert result["natural"] == run.result["natural"]
    byte_counts = [
        count_bytes(transport, "east", "transfer") for transport in (interrupted, resumed, evaluated)
    ]
    assert byte_counts == [200_000, run.backbone_file.stat().st_size - 200_000, 0]
    assert list(Path("site-east").rglob("backbone*")) == [Path("site-east/backbone.safetensors")]
    trained_bytes = sum(tensor.nbytes for tensor in read_tensors(run.model_file)[0].values())
    request_count = sum((name, request.kind) == ("east", "train") for name, request, _ in resumed.transcript)
    assert count_bytes(resumed, "east", "train") == request_count * trained_bytes


def test_private_probe_charges_budget_and_answers_nothing_else():
    transport = create_sites(max_dp_epsilon=4)
    run = deploy(
        transport, **SHORT_RUN | write_weights(CONVOLUTIONAL), recipe="probe", dp_epsilon=3, rounds=4
    )
    (entry,) = json.loads(Path("east.spent.json").read_text())["runs"].values()
    assert (entry["rounds"], entry["noise_multiplier"]) == (4, run.result["privacy"]["noise_multiplier"])
    _, message, reply = next(
        item for item in transport.transcript if item[1].kind == "head" and item[1].payload.tensors
    )
    site, request, tensors = (
        create_sites(max_dp_epsilon=4, allow_plain=True).handlers["east"],
        FitHead(**message.body),
        message.payload.tensors,
    )
    assert site.handle_request(request, tensors).payload.packed == reply.payload.packed
    assert (
        site.handle_request(request, tensors | {"radius": torch.tensor(0.5)}).body["declined"]
        == "already answered"
    )
    with pytest.raises(RequestRejectedError, match="plain sum against its terms"):
        site.handle_request(request.model_copy(update={"form": "plain"}), tensors)
    with pytest.raises(RequestRejectedError, match="does not fit"):
        site.handle_request(request.model_copy(update={"round": 4}), tensors)
    with pytest.raises(RequestRejectedError, match="not this site's"):
        site.handle_request(
            Train(agreement=request.agreement, round=1, form="masked", group=request.group), tensors
        )
