"""Every command, under CUDA's rules on where tensors may be."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch._dynamo  # its import must not see the mock
from helpers import (
    InProcessTransport,
    deploy,
    make_batch_norm_model,
    make_linear_model,
    make_random_image,
    make_site_handler,
    save_image,
)
from mock_cuda import mock_cuda

import fedtemper
from fedtemper.attacks.auto import AutoAttackStage
from fedtemper.attacks.threat import ThreatModel
from fedtemper.synthesis import stage
from fedtemper.synthesis.quality import GanQuality

LABELS = np.arange(120) % 4
IMAGES = (make_random_image(0, (120, 8, 8)) // 5 + 60 * LABELS[:, None, None]).astype(np.uint8)
TINY = {"data": "data.npz", "rounds": 1, "clients": 2, "partition": "iid", "samples": 8, "attacks": "fgsm"}
TINY |= {"model": make_linear_model, "progress": False, "show_images": True, "near_copies": False}


@pytest.fixture(autouse=True)
def use_gpu(monkeypatch):
    np.savez("data.npz", images=IMAGES, labels=LABELS)
    monkeypatch.setattr(
        stage,
        "assess_quality",
        lambda *overrides, assess=stage.assess_quality: assess(*overrides) and GanQuality("good"),
    )
    with mock_cuda(has_bfloat16=True):
        yield


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: torch.ones(2, device="cuda") + torch.ones(2),
        lambda: torch.ones(2).to("cuda").mul(2).numpy(),
        lambda: torch.rand(2, device="cuda", generator=torch.Generator("cpu")),
        lambda: torch.ones(2)[torch.ones(2, device="cuda") > 0],
        lambda: torch.nn.Linear(2, 2).to("cuda")(torch.ones(1, 2)),
    ],
)
def test_mock_cuda_rejects_mixed_devices(mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"device|GPU"):
        mistake()


@pytest.mark.parametrize("mistake", [float, lambda x: x[x > 0], lambda x: x[torch.tensor([0])]])
def test_mock_cuda_graph_rejects_synchronizing_operations(mistake):
    values, graph = torch.ones(1).to("cuda"), torch.cuda.CUDAGraph()
    graph.capture_begin()
    with pytest.raises(RuntimeError, match="graph"):
        mistake(values)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "auto", "epsilon": 0.5},
        {"rounds": 4, "augment": "shift-flip", "views": 4, "attacks": "pgd,triage"},
        {"dp_epsilon": 3, "model": "mcmahan", "epsilon": 0.5},
        {"norm": "l2", "attacks": "cw,triage", "precision": "float32"},
        {"recipe": "gear", "aggregator": "scaffold", "attack_steps": 1, "norm_penalty": 1e-4},
        {"recipe": "fedtrades", "aggregator": "fedprox", "attack_steps": 1},
        {"recipe": "fedmart", "attack_steps": 1, "server_optimizer": "adam"},
        {"recipe": "calfat", "attack_steps": 1, "server_optimizer": "momentum"},
        {"recipe": "naivefat", "attack_steps": 1, "model": make_batch_norm_model},
    ],
)
def test_training_runs_on_cuda(settings):
    assert fedtemper.train(**TINY | settings).settings.device == "cuda"


def test_synthesis_and_local_ensemble_run_on_cuda():
    gan = {"recipe": "gan-ensemble", "model": "dcgan", "synthesis_clients": "all", "gan_epochs": 2}
    ensemble = fedtemper.local_ensemble(fedtemper.train(**TINY | gan), 0)
    assert ensemble(torch.rand(2, 1, 8, 8)).shape == (2, 4)


def test_evaluation_and_export_run_on_cuda():
    run = fedtemper.train(**TINY | {"method": "smoothing", "model": "mcmahan", "epsilon": 0.5})
    first = run.result["natural"]
    run.result_file.unlink()
    assert fedtemper.resume(run, progress=False).result["natural"] == first
    assert fedtemper.evaluate(run, attacks="fgsm", samples=4, progress=False)["natural"] == first
    assert fedtemper.certify(run, samples=2, draws=64, progress=False)["samples"] == 2
    save_image(Path("one.png"), IMAGES[0])
    assert fedtemper.predict(run, "one.png", progress=False)[0]["class"] in "0123"
    assert not next(fedtemper.load_model(run).parameters()).is_cuda


def test_compare_runs_on_cuda():
    assert len(fedtemper.compare(recipes="temper,fedavg", **TINY)["rows"]) == 2


def test_deployment_runs_on_cuda():
    sites = {
        name: make_site_handler((IMAGES[part], LABELS[part]), name, near_copies=False, test_fraction=0.45)
        for name, part in (("north", slice(None)), ("south", slice(100)))
    }
    run = deploy(InProcessTransport(sites), model="mcmahan", rounds=2, attacks="fgsm", epsilon=0.5)
    assert (run.settings.device, run.result["rounds"]) == ("cuda", 2)


@pytest.mark.parametrize("name", ["apgd-ce", "apgd-t", "fab-t", "square"])
def test_autoattack_stage_runs_on_cuda(name):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 4)).to("cuda").requires_grad_(False)
    images = torch.rand(3, 1, 8, 8).to("cuda")
    classes = 2 if name == "fab-t" else 4
    stage, labels = AutoAttackStage(name, queries=20), model(images).argmax(1)
    assert stage.compute_robust_mask(model, images, labels, classes, ThreatModel(1e-6), 0).all()
    assert not stage.compute_robust_mask(model, images, labels, classes, ThreatModel(0.5), 0).any()
