"""Whole deployments, with the sites in this process."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import (
    InProcessTransport,
    deploy,
    load_test_data,
    make_linear_model,
    make_site_handler,
    save_image,
)
from torch import nn

import fedtemper
from fedtemper import FedtemperError, UsageError
from fedtemper.data.dataset import Split
from fedtemper.deploy.coordinator.dispatcher import WaitPolicy
from fedtemper.deploy.protocol import RequestRejectedError, Train
from fedtemper.runs.checkpoint import load_checkpoint

SITES = {"east": range(900), "north": range(900, 1250), "south": range(1250, 1600)}
TINY = {"model": "mcmahan", "rounds": 2, "attacks": "fgsm", "epsilon": 0.1}


def write_tables(split=True, patient_of=lambda n: n // 2):
    """A table for each site, and all.csv with every row. The classes are odd and even."""
    images, everyone = load_test_data("digits").images, []
    header = f"file,label,site,patient{',split' * split}\n"
    for site, numbers in SITES.items():
        rows = []
        for n in numbers:
            save_image(
                Path(f"images/{n}.png"), (images.get_pixels(slice(n, n + 1))[0, 0] * 255).byte().numpy()
            )
            part = f",{'test' if n // 2 % 3 == 0 else 'train'}" * split
            rows.append(f"images/{n}.png,{int(images.labels[n]) % 2},{site},{patient_of(n)}{part}\n")
        Path(f"{site}.csv").write_text(header + "".join(rows))
        everyone += rows
    Path("all.csv").write_text(header + "".join(everyone))


def create_sites(prefix="site", tamper=None, **settings):
    handlers = {
        name: make_site_handler(f"{name}.csv", f"{prefix}-{name}", near_copies=False, **settings)
        for name in SITES
    }
    return InProcessTransport(handlers, *filter(None, [tamper]))


def test_deployment_metrics_equal_simulation_metrics():
    write_tables()
    settings = TINY | {"rounds": 8, "attacks": "fgsm,bim"}
    deployed = deploy(create_sites(share_figures=True), **settings)
    simulated = fedtemper.train(
        data="all.csv",
        partition="by-site",
        near_copies=False,
        threads=1,
        workers=1,
        progress=False,
        **settings,
    )
    first, right = deployed.result, simulated.result
    assert deployed.model_file.read_bytes() == simulated.model_file.read_bytes()
    for key in ("natural", "balanced", "natural_of_attacked", "samples", "patients", "collapsed", "warnings"):
        assert first[key] == right[key], key
    for name in ("fgsm", "bim"):
        assert (first["robust"][name], first["intervals"][name]) == (
            right["robust"][name],
            right["intervals"][name],
        )
    assert first["intervals"]["natural"] == right["intervals"]["natural"]
    for actual, expected in zip(first["per_class"], right["per_class"], strict=True):
        assert actual["sensitivity"]["value"] == expected["sensitivity"]["value"]
        assert actual["sensitivity"]["interval"] == pytest.approx(
            expected["sensitivity"]["interval"], abs=0.02
        )
    assert first["privacy"]["secure_sum"] and not right["privacy"]["secure_sum"]
    assert [row["natural"] for row in first["per_client"]] == [row["natural"] for row in right["per_client"]]


def test_local_evaluation_excludes_training_images():
    write_tables(split=False)
    run = deploy(create_sites(), **TINY)
    tested = run.info["held_out"]["north"]["test"]
    local = fedtemper.evaluate("site-north", data="north.csv", attacks="fgsm", progress=False)
    pooled = fedtemper.evaluate("site-north", data="all.csv", attacks="fgsm", progress=False)
    assert (local["samples"]["natural"], pooled["left_out"]) == (tested, len(SITES["north"]) - tested)
    at_the_coordinator = fedtemper.evaluate(run, data="all.csv", attacks="fgsm", progress=False)
    assert (at_the_coordinator["samples"]["natural"], "unchecked" in at_the_coordinator["warnings"]) == (
        1600,
        True,
    )


def test_init_excludes_trained_patients_from_test_split():
    write_tables(split=False)
    first = deploy(create_sites(), **TINY)
    with pytest.raises(RequestRejectedError, match="--init"):
        deploy(create_sites("elsewhere/site"), out="lost", **TINY, init=first)
    deploy(create_sites("later", test_fraction=0.5), out="second", **TINY, init=first)
    before, after = (Split.load(Path(f"{prefix}-east/split.safetensors")) for prefix in ("site", "later"))
    assert set(after.test) == set(before.test)


@pytest.mark.parametrize(
    "flags", [{"batch_norm": "group"}, {"epsilon": 0, "attack_steps": 5}, {"model": "auto"}]
)
def test_overridden_flags_resume_run(flags):
    write_tables()
    run = deploy(create_sites(), **TINY | flags)
    run.result_file.unlink()
    assert deploy(create_sites(), **TINY | flags).is_finished
    with pytest.raises(UsageError, match="another --rounds"):
        deploy(create_sites(), **TINY | flags | {"rounds": 3})


def make_loss_tamperer(*liars):
    def tamper(site, request, reply):
        if site in liars and isinstance(request, Train):
            return replace(reply, body={"metrics": reply.body["metrics"] | {"loss": 1e12}})
        return reply

    return tamper


def test_implausible_loss_is_dropped_if_quorum_remains():
    write_tables()
    plain = TINY | {"secure_sum": False, "policy": WaitPolicy(quorum=2, timeout=60)}
    run = deploy(create_sites(tamper=make_loss_tamperer("south"), allow_plain=True), **plain)
    assert not run.result["privacy"]["secure_sum"]
    assert all(line["loss"] < 5 for line in run.metrics())
    with pytest.raises(FedtemperError, match="1 of 3 sites gave a usable answer, and 2 must"):
        deploy(
            create_sites("other", make_loss_tamperer("north", "south"), allow_plain=True),
            out="short",
            **plain,
        )


def make_partly_frozen_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(1, 1, 1).requires_grad_(False), *make_linear_model(2))


def test_frozen_weights_are_sent_once_and_persist():
    write_tables()
    transport = create_sites(model=make_partly_frozen_model(1))
    run = deploy(transport, **TINY | {"model": make_partly_frozen_model(0)})
    with_frozen = [
        request.kind
        for site, request, _ in transport.transcript
        if site == "east" and "0.weight" in request.payload.tensors
    ]
    assert with_frozen == ["prepare", "finish"]
    natural = run.result["natural"]
    run.result_file.unlink()
    assert (
        deploy(
            create_sites(model=make_partly_frozen_model(1)), **TINY | {"model": make_partly_frozen_model(0)}
        ).result["natural"]
        == natural
    )


def test_memory_format_comes_from_run(monkeypatch):
    write_tables()
    with monkeypatch.context() as patch:
        results = iter([False])  # only the coordinator finds channels-last impossible
        patch.setattr("fedtemper.models.profile._supports_channels_last", lambda *_: next(results, True))
        plain = deploy(create_sites(), **TINY, precision="float32")
    fast = deploy(create_sites("fast"), out="fast", **TINY, precision="float32")
    assert (plain.info["channels_last"], fast.info["channels_last"]) == (False, True)
    assert plain.metrics()[1]["loss"] == pytest.approx(fast.metrics()[1]["loss"], rel=1e-2)
    with pytest.raises(UsageError, match="another memory order"):
        load_checkpoint(plain.checkpoint_file, torch.device("cpu"), channels_last=True)
