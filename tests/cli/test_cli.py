import argparse
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import load_test_data, make_random_image, save_image

from fedtemper.cli import main
from fedtemper.cli.parser import _build_parsers


def test_train_prints_progress_to_stderr_and_result_to_stdout(capsys):
    flags = "--recipe fedpgd --attack-steps 1 --rounds 2 --samples 20 --epsilon 8/255 --out run"
    assert main(["train", *flags.split()]) == 0
    out, err = capsys.readouterr()
    assert "fedtemper evaluate run" in out
    assert "round 2/2" in err
    result = json.loads(Path("run/result.json").read_text())
    assert (result["format_version"], result["rounds"], result["train_images"]) == (4, 2, 2 * 1438)
    assert (result["epsilon"], list(result["robust"])) == (
        8 / 255,
        ["fgsm", "bim", "pgd", "cw", "triage", "worst"],
    )
    assert {path.suffix for path in Path("run").iterdir()} <= {
        "",
        ".toml",
        ".json",
        ".jsonl",
        ".safetensors",
        ".html",
        ".csv",
    }


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train --round 3", "Did you mean --rounds?"),
        ("train --epsilon 8", "8/255"),
        ("train --rounds", "expected one argument"),
        ("train --data cifar-10", "Did you mean cifar10?"),
        ("train --config none.toml", "Cannot read none.toml"),
        ("train --device cuda:99", "no device"),
        ("train --partition by-site", "--site-column"),
        ("compare --vary beta", "NAME=A,B"),
        ("compare --vary beta=0.1,-1", "greater than 0"),
        ("resume nowhere", "not a run directory"),
        ("export nowhere --format tflite", "onnx"),
    ],
)
def test_usage_error_exits_2_and_writes_nothing(command, message, capsys):
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), list(Path().iterdir())) == ("", 1, [])
    assert message in err


def list_commands(parser, words=()):
    yield words
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from list_commands(inner, (*words, word))


@pytest.mark.parametrize("words", list(list_commands(_build_parsers()[0])), ids=" ".join)
def test_every_command_has_help(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*words, "--help"])
    out = capsys.readouterr().out
    assert f"fedtemper {' '.join(words)}" in out
    assert "%%" not in out


def test_usage_error_does_not_import_torch():
    script = "import sys; from fedtemper.cli import main\n"
    script += "main(['train', '--epsilon', '8']); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


def test_evaluate_inspect_and_predict_print_machine_readable_results(digits_run, capsys):
    def output(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    metrics = json.loads(
        output("evaluate", digits_run.path, "--attacks", "fgsm", "--samples", "50", "--json")
    )
    assert (metrics["natural"], metrics["samples"]["robust"]) == (digits_run.result["natural"], 50)
    assert sum(json.loads(output("inspect", "digits", "--json"))["classes"].values()) == 1797
    images = load_test_data("digits").train
    save_image(Path("digit.png"), (images.get_pixels()[0, 0] * 255).byte().numpy())
    header, row = output("predict", digits_run.path, "digit.png").splitlines()
    assert header.startswith("file,class,p(0),")
    assert row.startswith(f"digit.png,{images.labels[0]},")


def test_results_are_utf_8_in_any_locale(monkeypatch):
    for n in range(10):
        save_image(Path(f"{n}.png"), make_random_image(n))
    Path("list.csv").write_text("".join(f"{n}.png,{['良性', 'Zoë'][n % 2]}\n" for n in range(10)), "utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii", write_through=True))
    assert main(["inspect", "list.csv", "--list"]) == 0
    assert written.getvalue().decode().count("良性") == 5
