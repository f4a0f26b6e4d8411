import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import QUICK, load_test_data, make_linear_model

import fedtemper
from fedtemper import DivergedError, Run, UsageError
from fedtemper.runs.checkpoint import load_checkpoint

SCAFFOLD = {"recipe": "gear", "aggregator": "scaffold", "attack_steps": 1, "participation": 0.6}


def read_weights(run):
    return Run(run).model_file.read_bytes()


def fail_write(patch, index):
    """Makes the disk fill up at the given write."""
    real, count = os.fsync, iter(range(1000))

    def fsync(descriptor):
        if next(count) == index:
            os.ftruncate(descriptor, max(0, os.fstat(descriptor).st_size - 5))
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    patch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("settings", [{}, SCAFFOLD], ids=["temper", "scaffold"])
def test_after_full_disk_at_any_write_run_ends_with_same_weights(settings, monkeypatch):
    options = QUICK | {"train_samples": 150, "round_images": 100, "test_fraction": 0.02, **settings}
    monkeypatch.setattr("fedtemper.report.page.write_page", lambda _, path, **__: path.write_text("report"))
    monkeypatch.setattr("fedtemper.workflows.simulation.compute_illustrations", lambda *_: {})
    whole = fedtemper.train(**options, out="whole")
    for index in range(13):
        run = Run(f"cut{index}")
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            fail_write(patch, index)
            fedtemper.train(**options, out=run)
        if run.is_started:
            fedtemper.resume(run, progress=False)
        else:
            fedtemper.train(**options, out=run)
        assert read_weights(run) == read_weights(whole)
        assert [line["round"] for line in run.metrics()] == [1, 2]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_stopped_process_resumes_to_same_weights(stop):
    flags = [
        "--model",
        "tempernet-small",
        "--rounds",
        "25",
        "--samples",
        "20",
        "--attacks",
        "fgsm",
        "--out",
        "cut",
    ]
    command = [sys.executable, "-m", "fedtemper", "train", "--workers", "2", "--threads", "1", *flags]
    restore_ctrl_c = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_ctrl_c) as process:
        while len(Run("cut").metrics()) < 3:
            assert process.poll() is None
            time.sleep(0.01)
        with pytest.raises(UsageError, match="Another process"):
            fedtemper.resume("cut")
        process.send_signal(stop)
        message = process.communicate()[1]
    if stop == signal.SIGINT:
        assert process.returncode == 130
        assert message.endswith("Resume with: fedtemper resume cut\n")
    assert not Run("cut").is_finished
    fedtemper.resume("cut", progress=False)
    assert read_weights("cut") == read_weights(fedtemper.train(config="cut/config.toml", progress=False))


def test_another_seed_gives_other_weights():
    assert read_weights(fedtemper.train(**QUICK, seed=1)) != read_weights(fedtemper.train(**QUICK, seed=2))


def test_existing_output_is_never_overwritten(digits_run):
    before = read_weights(digits_run)
    with pytest.raises(UsageError, match="already holds a run"):
        fedtemper.train(**QUICK, out=digits_run)
    Path("mine").mkdir()
    Path("mine/run.json").write_text("precious")
    for out in ("mine", "mine/run.json"):
        with pytest.raises(UsageError, match="not empty"):
            fedtemper.train(**QUICK, out=out)
    with pytest.raises(UsageError, match="not a fedtemper report"):
        fedtemper.write_report(digits_run, out="mine/run.json")
    assert (read_weights(digits_run), Path("mine/run.json").read_text()) == (before, "precious")


def test_resume_rejects_changed_data():
    images = load_test_data("digits").test
    run = fedtemper.train(**QUICK, data=(images.get_stored(), images.labels))
    run.result_file.unlink()
    with pytest.raises(UsageError, match="data="):
        fedtemper.resume(run)
    with pytest.raises(UsageError, match="data has changed"):
        fedtemper.resume(run, data=(images.get_stored(), images.labels.roll(1)))


def test_divergence_stops_and_keeps_last_good_checkpoint():
    options = {
        "recipe": "fedavg",
        "model": make_linear_model(10),
        "rounds": 50,
        "weight_decay": 600,
        "eval_every": 50,
    }
    with pytest.raises(DivergedError, match=r"diverged in round \d+\. The checkpoint"):
        fedtemper.train(**QUICK | options, out="run")
    state, _ = load_checkpoint(Run("run").checkpoint_file, torch.device("cpu"), channels_last=True)
    assert state.round == len(Run("run").metrics()) >= 1
    assert state.broadcast["parameters"].isfinite().all()
    assert not Run("run").is_finished


def test_training_monitors_validation_split():
    run = fedtemper.train(**QUICK, validation=0.1)
    assert run.info["monitored_split"] == "validation"
    assert (
        run.metrics()[-1]["natural_images"] == len(load_test_data("digits", validation=0.1).validation) < 200
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "settings", [{}, SCAFFOLD, {"synthesis": "ensemble", "synthesis_clients": "all", "gan_epochs": 2}]
)
def test_deterministic_cuda_runs_repeat(settings):
    first, second = (
        fedtemper.train(**QUICK, **settings, device="cuda", deterministic=True) for _ in range(2)
    )
    assert read_weights(first) == read_weights(second)
