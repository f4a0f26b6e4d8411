"""`--compile` against eager execution, on a GPU if there is one."""

import numpy as np
import pytest
import torch
from helpers import FixedPerturbation, make_batch_norm_model, make_linear_model, make_random_image
from torch._dynamo.utils import counters

import fedtemper
from fedtemper.federation.compilation import choose_compiled_size
from fedtemper.federation.trainer import Trainer
from fedtemper.tensors import read_tensors

HAS_GPU = torch.cuda.is_available()
SETTINGS = {
    "data": (make_random_image(0, (100, 8, 8)), np.arange(100) % 4),
    "near_copies": False,
    "model": make_linear_model,
}
SETTINGS |= {"clients": 2, "partition": "iid", "rounds": 2, "batch_size": 16, "attack_steps": 2}
SETTINGS |= {"precision": "float32", "deterministic": True, "calibrate": False, "workers": 1}
SETTINGS |= {"samples": 4, "attacks": "fgsm", "progress": False}


def train_weights(**overrides):
    """Return the change of all weights and buffers over a run, as one vector."""
    run = fedtemper.train(**SETTINGS | overrides)
    final, initial = read_tensors(run.model_file)[0], read_tensors(run.initial_file)[0]
    return torch.cat([(final[name] - initial[name]).flatten() for name in final if "batches" not in name])


def assert_matches_eager(**overrides):
    expected = train_weights(**overrides, compile=False)
    counters.clear()
    actual = train_weights(**overrides, compile=True)
    assert counters["stats"]["unique_graphs"] > 0
    assert not counters["graph_break"]
    assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.fixture
def skip_code_generation(monkeypatch):
    """Trace the forward and backward graphs, but do not spend CPU time on compiling C++ for them."""
    if not HAS_GPU:
        compile_function = torch.compile
        monkeypatch.setattr(
            torch,
            "compile",
            lambda function, **_: compile_function(function, dynamic=False, backend="aot_eager"),
        )


def test_generated_kernels_match_eager_weights():
    assert_matches_eager(recipe="fedpgd", model="cnn")


@pytest.mark.usefixtures("skip_code_generation")
@pytest.mark.parametrize(
    "overrides",
    [
        {"recipe": "temper", "model": "tempernet-small", "batch_size": 40, "server_optimizer": "sgd"},
        {"recipe": "fedtrades", "aggregator": "fedprox", "norm": "l2"},
        {"recipe": "fedmart", "aggregator": "scaffold", "augment": "shift-flip"},
        {"recipe": "naivefat", "model": make_batch_norm_model},
        {"recipe": "gear"},
        {"recipe": "calfat"},
        {"recipe": "fedavg", "method": "smoothing", "norm": "l2"},
        {"recipe": "fedpgd", "method": FixedPerturbation, "epsilon": 0.1},
    ],
    ids=lambda overrides: overrides["recipe"],
)
def test_traced_graphs_match_eager_weights(overrides):
    assert_matches_eager(**overrides)


@pytest.mark.usefixtures("skip_code_generation")
def test_varying_batch_sizes_do_not_recompile():
    counters.clear()
    train_weights(recipe="temper", compile=True, partition="dirichlet", beta=1, adaptive_attack=False)
    assert counters["stats"]["unique_graphs"] == 2  # the attack and the loss


def test_compiler_failure_names_no_compile(monkeypatch):
    def fail_to_compile(*_):
        raise RuntimeError("No working C++ compiler found")

    compile_function = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: compile_function(function, backend=fail_to_compile)
    )
    with pytest.raises(fedtemper.UsageError, match="--no-compile"):
        train_weights(recipe="fedpgd", compile=True)


@pytest.mark.parametrize(
    ("batch_size", "max_pass_size", "expected"), [(128, 4096, 128), (128, 48, 32), (101, 60, 51)]
)
def test_compiled_size_fits_one_pass(batch_size, max_pass_size, expected):
    assert choose_compiled_size(batch_size, max_pass_size) == expected


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("recipe", ["gear", "temper"])
def test_eager_step_does_not_synchronize(recipe, monkeypatch):
    compute_gradient, call_count = Trainer.compute_gradient, []

    def compute_gradient_without_synchronizing(*args):
        call_count.append(1)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return compute_gradient(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "compute_gradient", compute_gradient_without_synchronizing)
    train_weights(recipe=recipe, model="cnn", augment="shift-flip", compile=False)
    assert call_count
