import re
from pathlib import Path

import pytest
from helpers import QUICK, make_linear_model, make_method

import fedtemper
from fedtemper import UsageError
from fedtemper.config.recipes import ALGORITHMS
from fedtemper.methods import Method

TINY = QUICK | {"model": make_linear_model(10), "attacks": "fgsm"}


def test_custom_algorithm_needs_only_registration(monkeypatch):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    Path("signs.py").write_text(re.findall(r"(?s)```python\n(.*?)```", page)[1])
    monkeypatch.setitem(ALGORITHMS, "signs", "signs:SignSgd")
    run = fedtemper.train(**QUICK | {"rounds": 20}, aggregator="signs", partition="iid")
    assert run.result["natural"] > 0.8
    assert run.settings.server_optimizer == "muon"


def test_method_may_be_defined_in_function_and_resumed():
    class Halved(Method):
        def loss(self, model, batch, adversarial):
            return super().loss(model, batch, adversarial) / 2

    run, whole = (fedtemper.train(**TINY, method=method) for method in (Halved, "pgd"))
    assert run.metrics()[0]["loss"] == pytest.approx(whole.metrics()[0]["loss"] / 2)
    run.result_file.unlink()
    with pytest.raises(UsageError, match="trains with the method"):
        fedtemper.resume(run, model=make_linear_model(10), method=type(make_method("pgd")))
    assert fedtemper.resume(run, model=make_linear_model(10), method=Halved).is_finished


def test_log_has_attackers_steps_when_only_some_clients_attack():
    run = fedtemper.train(**TINY, recipe="naivefat", share_of="clients", adversarial_share=0.2, seed=0)
    assert [line["attack_steps"] for line in run.metrics()] == [10, 10]
