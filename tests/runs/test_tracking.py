"""The trackers, read back through their own libraries."""

import pytest
from helpers import QUICK, InProcessTransport, deploy, load_test_data, make_site_handler

import fedtemper


def interrupt_and_resume(tracker):
    run = fedtemper.train(**QUICK | {"rounds": 3}, tracker=tracker, on_round=lambda line: line["round"] == 2)
    assert len(run.metrics()) == 2 and not run.is_finished
    fedtemper.resume(run, progress=False)
    return run, [line["loss"] for line in run.metrics()]


def test_tensorboard_logs_each_round():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run, losses = interrupt_and_resume("tensorboard")
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(losses)


def test_coordinator_logs_its_rounds():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    digits = load_test_data("digits").images
    parts = {str(n): (digits.get_stored()[n::3], digits.labels[n::3]) for n in range(3)}
    sites = {name: make_site_handler(part, f"site-{name}", near_copies=False) for name, part in parts.items()}
    run = deploy(InProcessTransport(sites), model="mcmahan", rounds=2, attacks="fgsm", tracker="tensorboard")
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in run.metrics()])


def test_mlflow_logs_each_round(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    from mlflow import MlflowClient

    run, losses = interrupt_and_resume("mlflow")
    client = MlflowClient(f"sqlite:///{run.path.absolute().parent}/mlflow.db")
    (entry,) = client.search_runs([client.get_experiment_by_name("fedtemper").experiment_id])
    assert (entry.info.status, entry.data.params["rounds"]) == ("FINISHED", "3")
    assert [item.value for item in client.get_metric_history(entry.info.run_id, "loss")] == pytest.approx(
        losses
    )
