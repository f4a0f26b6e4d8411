"""What release 0.3.0 stored for a deployment that stopped in round 3. Its keys protect nothing."""

import shutil
from pathlib import Path

import pytest
from helpers import InProcessTransport, deploy, make_linear_model, make_random_image, make_site_handler

import fedtemper
from fedtemper.deploy import api


@pytest.fixture(autouse=True)
def copy_state():
    shutil.copytree(Path(__file__).parent / "release-0.3.0", ".", dirs_exist_ok=True)


def test_paused_deployment_resumes():
    handlers = {
        name: make_site_handler(
            (make_random_image(seed, (70, 8, 8)), [0, 1, 2, 0, 0, 1, 2] * 10),
            f"site-{name}",
            model=make_linear_model,
        )
        for seed, name in enumerate(("east", "north", "south"))
    }
    previous_metrics = fedtemper.Run("run").metrics()
    run = deploy(InProcessTransport(handlers), model=make_linear_model, rounds=5, attacks="fgsm")
    assert run.metrics()[:2] == previous_metrics
    # The sites have already answered round 3 in the older encoding, and never answer a round twice.
    assert [line["images"] > 0 for line in run.metrics()] == [True, True, False, True, True]
    assert run.result["samples"]["natural"] == 42 and "unchecked" in run.result["warnings"]
    assert fedtemper.load_model("site-east", model=make_linear_model).classes == ("0", "1", "2")


def test_coordinator_directory_keeps_its_invitations():
    api.invite("hub", "south")
    assert [site["name"] for site in api.status("hub")["sites"]] == ["north", "south"]
