"""What goes wrong on a GPU, acted out on the CPU."""

import pytest
import torch
from helpers import FORMAT, QUICK, make_linear_model
from torch import nn

import fedtemper
from fedtemper import UsageError, hardware
from fedtemper.models import tempernet
from fedtemper.models.profile import are_layouts_equivalent


class SmallMemory(nn.Module):
    def __init__(self, max_count):
        super().__init__()
        self.network, self.most = make_linear_model(10), max_count

    def forward(self, x):
        if len(x) > self.most and torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        return self.network(x)


def test_pass_that_runs_out_of_memory_is_halved_and_gives_same_result():
    options = QUICK | {"recipe": "fedavg", "precision": "float32", "attacks": "bim,apgd", "samples": 200}
    options |= {"epsilon": 0.4, "rounds": 1}
    small, large = (
        fedtemper.train(**options | {"model": SmallMemory(max_count)}) for max_count in (20, 10**6)
    )
    assert small.result["robust"] == large.result["robust"]
    weights = [fedtemper.load_model(run, model=SmallMemory(20)).state_dict() for run in (small, large)]
    torch.testing.assert_close(*weights)


def test_insufficient_memory_is_usage_error():
    with pytest.raises(UsageError, match="too little memory"):
        fedtemper.train(**QUICK | {"model": SmallMemory(0)})


def test_auto_skips_gpu_that_torch_has_no_kernels_for(monkeypatch):
    def raise_missing_kernel(*_, **__):
        raise RuntimeError("no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_missing_kernel)
    assert hardware.resolve_device("auto").type == "cpu"


class WrongWhenChannelsLast(nn.Module):
    def forward(self, x):
        return x if x.is_contiguous() else x.detach() + (x - x.detach()).flip(3)


def test_layout_with_wrong_gradients_is_detected():
    wrong = nn.Sequential(nn.Conv2d(1, 4, 3), WrongWhenChannelsLast(), nn.Flatten(), nn.Linear(144, 3))
    assert not are_layouts_equivalent(wrong, FORMAT, "cpu")
    assert are_layouts_equivalent(tempernet.build_small((1, 8, 8), 3), FORMAT, "cpu")
