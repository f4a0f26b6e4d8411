import os

import pytest
import torch
from helpers import QUICK
from hypothesis import settings

import fedtemper
from fedtemper.workflows import illustrations

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # its kernels then run in NumPy


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FEDTEMPER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def real_tsne():
    """Replace t-SNE, which takes most of a short run's time, and yield the real function."""
    original = illustrations._compute_tsne
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(illustrations, "_compute_tsne", lambda features, _seed: features[:, [0, -1]])
        yield original


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_backbone_inputs(monkeypatch):
    monkeypatch.setattr("fedtemper.models.timm_models._MIN_PRETRAINED_SIDE", 32)


@pytest.fixture(scope="session")
def digits_run(private_cache, tmp_path_factory):
    """A robustly trained model."""
    out = tmp_path_factory.mktemp("runs") / "digits"
    return fedtemper.train(
        **QUICK | {"rounds": 30, "samples": 400, "attacks": "fgsm,bim,pgd,cw", "report": True}, out=out
    )
