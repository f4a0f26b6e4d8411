"""The weights of short runs, which moving code must not change.

Each is pinned by three fixed projections of the change in its weights. Change a value only with the
algorithm, and say so in the changelog.
"""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import make_linear_model, make_random_image
from torch import nn

import fedtemper
from fedtemper.synthesis import stage
from fedtemper.synthesis.quality import GanQuality
from fedtemper.tensors import read_tensors

DATA = (make_random_image(0, (150, 8, 8)), [0, 1, 2] * 50)
COMMON = {"rounds": 3, "clients": 3, "attacks": "fgsm", "samples": 3, "progress": False, "data": DATA}
COMMON |= {"precision": "float32", "workers": 1, "threads": 1, "epsilon": 0.02, "calibrate": False}
LOCAL = {"recipe": "gear", "attack_steps": 2, "batch_size": 16, "learning_rate": 0.002}
GAN = {"partition": "one-class", "scarce_clients": 1, "scarce_fraction": 0.3, "gan_epochs": 2}
RUNS = {
    "gradient": {},
    "gradient, adam": {"server_optimizer": "adam"},
    "fedavg": LOCAL,
    "fedavg, momentum": LOCAL | {"server_optimizer": "momentum", "local_steps": 3},
    "fedprox": LOCAL | {"aggregator": "fedprox", "mu": 5},
    "scaffold": LOCAL | {"aggregator": "scaffold", "participation": 0.67},
    "gan-ensemble": GAN | {"recipe": "gan-ensemble", "model": "dcgan"},
    "gan-pooled": GAN | {"recipe": "gan-pooled", "model": "dcgan"},
}
PINNED = {
    "gradient": [-0.0666748, -0.0195611, 0.0262216],
    "gradient, adam": [0.0506572, 0.0328949, -0.0184634],
    "fedavg": [0.399992, 0.190193, -1.12391],
    "fedavg, momentum": [0.631284, 0.248383, -1.04093],
    "fedprox": [0.396842, 0.190123, -1.12434],
    "scaffold": [0.132527, 0.149807, -0.933217],
    "gan-ensemble": [-0.007415, -0.0226456, -0.0020616],
    "gan-pooled": [-0.00656587, 0.0100076, -0.0390875],
    "format-1": [0.00883308, 0.00239778, -0.00580323],
    "format-2": [0.0126974, -0.00806894, -0.000228384],
    "format-3": [0.0113863, 0.00262506, -0.00960018],
    "format-4": [0.0113863, 0.00262506, -0.00960018],
}


def small_cnn():
    return nn.Sequential(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.Tanh(), nn.Flatten(), nn.Linear(216, 3))


def compute_projections(run):
    first, last = (read_tensors(path)[0] for path in (run.initial_file, run.model_file))
    change = torch.cat(
        [(last[name] - first[name]).flatten().double() for name in sorted(last) if "num_" not in name]
    )
    indices = torch.arange(len(change))
    return [float(change @ (indices * step).double().sin()) for step in (1, 7, 31)]


@pytest.mark.parametrize("name", RUNS)
def test_each_algorithm_gives_pinned_weights(name, monkeypatch):
    monkeypatch.setattr(stage, "assess_quality", lambda *_: GanQuality("good", 1, 1))
    run = fedtemper.train(**COMMON | {"model": small_cnn} | RUNS[name])
    assert compute_projections(run) == pytest.approx(PINNED[name], rel=2e-3)


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3", "format-4"])
def test_each_format_resumes_to_pinned_weights(name):
    run = fedtemper.Run(shutil.copytree(Path(__file__).parent / name, "run"))
    run.result_file.unlink()
    run.config_file.write_text(run.config_file.read_text().replace("rounds = 2", "rounds = 3"))
    fedtemper.resume(
        run, model=make_linear_model, data=(make_random_image(0, (60, 8, 8)), [0, 1, 2] * 20), progress=False
    )
    assert run.result["rounds"] == 3
    assert compute_projections(run) == pytest.approx(PINNED[name], rel=2e-3)
