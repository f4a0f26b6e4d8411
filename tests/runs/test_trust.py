"""Run directories and reports that are passed around, or damaged on the way."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, make_linear_model, make_random_image, save_image, write_study

import fedtemper
from fedtemper.cli import main
from fedtemper.runs.directory import open_output_directory

TINY = QUICK | {"model": make_linear_model, "clients": 1, "attacks": "fgsm"}
TRAP = "open('CODE_RAN', 'w').close()\nfrom fedtemper.models.tempernet import build_small as build\n"
DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: content[:-200] + bytes(199) + content[-1:],
    "empty": lambda content: b"",
}


@pytest.fixture
def run(digits_run):
    save_image(Path("x.png"), make_random_image(0))
    return fedtemper.Run(shutil.copytree(digits_run, "run"))


@pytest.mark.parametrize(
    "command", ["predict run x.png", "evaluate run", "export run", "resume run", "train --init run"]
)
def test_opening_run_imports_no_code_that_user_has_not_named(run, command, capsys):
    Path("trap.py").write_text(TRAP)
    run.config_file.write_text(run.config_file.read_text().replace("tempernet-small", "trap:build"))
    if command.startswith("resume"):
        run.result_file.unlink()
    assert main(command.split()) == 2
    assert "--model trap:build" in capsys.readouterr().err
    assert not Path("CODE_RAN").exists()


def test_code_that_user_names_is_imported(run):
    Path("named.py").write_text(TRAP)
    run.config_file.write_text(run.config_file.read_text().replace("tempernet-small", "named:build"))
    assert main(["predict", "run", "x.png", "--model", "named:build"]) == 0


def test_resuming_imports_no_method_that_user_has_not_named(run):
    run.result_file.unlink()
    stored = run.config_file.read_text()
    run.config_file.write_text(stored.replace('method = "temper"', 'method = "helpers:NoRandomStart"'))
    assert main(["resume", "run"]) == 2
    assert main(["resume", "run", "--method", "helpers:NoRandomStart"]) == 0


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("config.toml", "predict run x.png"),
        ("run.json", "predict run x.png"),
        ("model.safetensors", "predict run x.png"),
        ("checkpoint.safetensors", "resume run"),
        ("split.safetensors", "resume run"),
        ("metrics.jsonl", "resume run"),
        ("views.safetensors", "report run"),
    ],
)
def test_corruption_is_detected_and_named(run, name, command, damage, capsys):
    (run.path / name).write_bytes(DAMAGE[damage]((run.path / name).read_bytes()))
    if command.startswith("resume"):
        run.result_file.unlink()
    assert main(command.split()) in (1, 2)
    assert name in capsys.readouterr().err


def test_runs_that_start_together_get_their_own_directories():
    def claim(_):
        with open_output_directory(None, "run") as path:
            (path / "config.toml").touch()
            return path

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(claim, range(8)))) == 8


def test_run_directory_names_no_file_or_patient_outside_its_predictions():
    table = Path(write_study())
    for name, label in (("DOE_19700101.png", 0), ("DOE_followup.png", 1)):
        save_image(Path("study", name), make_random_image(77))
        table.write_text(f"{table.read_text()}\n{name},{label},ROE")
    run = fedtemper.train(**TINY, data=table)
    assert any("DOE_followup.png" in note for note in fedtemper.inspect(table)["notes"])
    assert not [
        path.name
        for path in run.path.iterdir()
        for name in (b"DOE_", b"0-0.png")
        if name in path.read_bytes() and path != run.predictions_file
    ]


def test_another_window_or_tiny_sample_does_not_replace_summary():
    def verdict():
        return fedtemper.write_report(run).read_text().partition('class="verdict">')[2].partition("<")[0]

    images = make_random_image(0, (200, 8, 8)) // 2 + (np.arange(200, dtype=np.uint8) % 3 * 60)[:, None, None]
    np.savez("deep.npz", images=images.astype(np.uint16) * 16, labels=np.arange(200) % 3)
    run = fedtemper.train(**TINY | {"rounds": 20}, data="deep.npz")
    before = verdict()
    fedtemper.evaluate(run, model=make_linear_model, window="0,65535", samples=30, attacks="fgsm")
    fedtemper.evaluate(run, model=make_linear_model, samples=3, attacks="apgd")
    assert verdict() == before
    assert "read as 8x8 grey, intensity window 0 to 65535" in fedtemper.write_report(run).read_text()


def test_runs_on_different_data_of_one_name_are_not_averaged():
    runs = []
    for seed in range(2):
        Path(str(seed)).mkdir()
        np.savez(f"{seed}/scans.npz", images=make_random_image(seed, (60, 8, 8)), labels=np.arange(60) % 3)
        runs.append(fedtemper.train(**TINY, data=f"{seed}/scans.npz", seed=seed))
    page = fedtemper.write_report(runs).read_text()
    assert all(text in page for text in ("scans.npz (1)", "scans.npz (2)", "not ranked"))
