"""On a GPU where there is one, and otherwise on one that only pretends to record and replay."""

from contextlib import nullcontext

import pytest
import torch
import torch._dynamo  # its import must not see the pretence
from helpers import FixedPerturbation, make_linear_model, make_random_image
from mock_cuda import mock_cuda

import fedtemper
from fedtemper.federation import cuda_graphs

DATA = (make_random_image(0, (100, 8, 8)), torch.arange(100).numpy() % 2)
SMALL = {"data": DATA, "clients": 2, "partition": "iid", "rounds": 2, "batch_size": 9, "attack_steps": 1}
SMALL |= {"samples": 4, "attacks": "fgsm", "near_copies": False, "deterministic": True, "progress": False}
has_gpu = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def use_gpu(monkeypatch):
    monkeypatch.setenv("FEDTEMPER_CUDA_GRAPHS", "1")
    with nullcontext() if has_gpu else mock_cuda(has_bfloat16=True):
        yield


@pytest.fixture
def graphs(monkeypatch):
    """Grows by one with each that is recorded."""
    recorded, record = [], cuda_graphs.CudaGraphRunner._capture_graph
    monkeypatch.setattr(
        cuda_graphs.CudaGraphRunner, "_capture_graph", lambda *args: recorded.append(1) or record(*args)
    )
    return recorded


def train_and_get_weights(**settings):
    run = fedtemper.train(**SMALL | settings)
    return run.model_file.read_bytes(), [(line["loss"], line["images"]) for line in run.metrics()]


@pytest.mark.parametrize(
    "settings",
    [
        {"recipe": "gear", "aggregator": "scaffold", "augment": "shift-flip", "norm_penalty": 1e-4},
        {"recipe": "fedtrades", "aggregator": "fedprox", "norm": "l2", "local_steps": 4},
        {"recipe": "fedmart", "precision": "float32", "shift_fill": "reflection"},
        {"recipe": "naivefat", "model": "mcmahan"},
        {"recipe": "calfat", "model": "tempernet-small"},
        {"recipe": "fedavg", "method": "smoothing", "norm": "l2", "model": "dcgan"},
        {"recipe": "gan-pooled", "synthesis": "repeat", "synthesis_clients": "all", "synthetic_share": 0.5},
        pytest.param(
            {"recipe": "fedpgd", "model": "resnet18", "batch_norm": "batch"},
            marks=pytest.mark.skipif(not has_gpu, reason="too slow to pretend"),
        ),
    ],
)
def test_cuda_graphs_match_eager_steps(settings, graphs, monkeypatch):
    replayed = train_and_get_weights(**settings)
    assert len(graphs) >= 4
    graphs.clear()
    monkeypatch.setattr(cuda_graphs, "_MIN_STEPS", 1000)
    assert train_and_get_weights(**settings, workers=1) == replayed
    assert not graphs


def test_long_epoch_is_replayed_in_parts(graphs, monkeypatch):
    settings = {"recipe": "fedavg", "batch_size": 5, "rounds": 1}
    whole, recorded = train_and_get_weights(**settings), len(graphs)
    graphs.clear()
    monkeypatch.setattr(cuda_graphs, "_MAX_STEPS", 4)
    assert train_and_get_weights(**settings) == whole
    assert len(graphs) == 2 * recorded > 0


@pytest.mark.parametrize(
    "own",
    [{"model": make_linear_model}, {"method": FixedPerturbation, "epsilon": 0.1}, {"aggregator": "gradient"}],
)
def test_users_code_and_single_gradient_are_not_replayed(own, graphs):
    run = fedtemper.train(**SMALL | {"recipe": "fedpgd", "rounds": 1, "workers": 3} | own)
    assert (graphs, run.settings.workers) == ([], 1)


def test_cuda_graphs_are_off_by_default(graphs, monkeypatch):
    monkeypatch.delenv("FEDTEMPER_CUDA_GRAPHS")
    run = fedtemper.train(**SMALL | {"recipe": "fedavg", "rounds": 1})
    assert (graphs, run.settings.workers) == ([], 1)


@pytest.mark.skipif(not has_gpu, reason="needs a GPU")
def test_clients_run_on_concurrent_streams():
    assert fedtemper.train(**SMALL, recipe="gear").settings.workers == 2
