"""The docs' examples run, and the layers stay apart."""

import ast
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import openpyxl
import pytest
from backbones import write_weights
from helpers import load_test_data, save_image

import fedtemper
from fedtemper.cli import main
from fedtemper.cli.parser import parse_arguments

ROOT = Path(__file__).parents[1]
LAYERS = [
    "cli",
    "deploy",
    "api",
    "comparison",
    "report",
    "workflows",
    "runs",
    "engines",
    "federation",
    "evaluation",
]
LAYERS += ["synthesis", "methods", "attacks", "models", "tasks", "metrics", "privacy", "data", "config"]


def list_code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())


def list_anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_commands(page):
    lines = "".join(list_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [
        shlex.split(line.partition(" > ")[0], comments=True)[1:]
        for line in lines
        if line.startswith("fedtemper ")
    ]


@pytest.mark.parametrize(
    "page",
    [path.relative_to(ROOT) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]],
    ids=str,
)
def test_documented_commands_parse_and_links_resolve(page):
    assert all(parse_arguments(command)[0] for command in list_commands(page))
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]+))?\)", (ROOT / page).read_text()):
        path = ROOT / page.parent / target if target else ROOT / page
        assert path.exists() and (not anchor or anchor in list_anchors(path)), (target, anchor)


def test_documented_method_trains_robust_model():
    Path("pairing.py").write_text(list_code_blocks("docs/extending.md", "python")[0])
    assert main([*list_commands("docs/extending.md")[0], "--out", "run"]) == 0
    assert fedtemper.Run("run").result["robust"]["worst"] > 0.6


def test_documented_rule_poison_and_attack_work():
    Path("ideas.py").write_text(list_code_blocks("docs/extending.md", "python")[2])
    assert main([*list_commands("docs/extending.md")[1], "--out", "run"]) == 0
    run = fedtemper.Run("run")
    assert run.result["natural"] >= run.result["robust"]["ideas:brighten"] > 0.8
    run.result_file.unlink()
    assert main(["resume", "run"]) == 2


def test_documented_callback_stops_run_that_then_resumes(capsys):
    exec(list_code_blocks("docs/extending.md", "python")[3], names := {})
    rounds, is_finished = capsys.readouterr().out.split()
    assert (int(rounds) < 20, is_finished, names["run"].result["rounds"]) == (True, "False", 20)


def test_readme_goes_from_training_to_onnx_prediction(capsys):
    train, export = list_commands("README.md")
    assert (main([*train, "--rounds", "25"]), main(export)) == (0, 0)
    exec(list_code_blocks("README.md", "python")[0], {})
    assert capsys.readouterr().out.endswith("['0', '1', '2']\n")


def test_tutorial_works_as_written(small_backbone_inputs):
    images, book = load_test_data("digits").test, openpyxl.Workbook()
    book.active.append(["File", "Diagnosis", "Hospital", "Patient ID", "Sex"])
    for n in range(160):
        save_image(Path(f"study/scans/IM{n}.png"), (images.get_pixels()[n, 0] * 255).byte().numpy())
        book.active.append(
            [
                f"IM{n}.png",
                ["benign", "malignant"][images.labels[n] % 2],
                ["North", "South"][n < 70],
                n // 2,
                "FM"[n % 2],
            ]
        )
    book.save("study/labels.xlsx")
    for command in list_commands("docs/tutorial.md"):
        shorter = {"train": ["--rounds", "5"], "compare": ["--rounds", "2"], "evaluate": ["--epsilon", "0.4"]}
        if "1/255" in command:  # a tiny backbone stands in for the download
            shorter["train"] = [f"--{name}={value}" for name, value in write_weights().items()]
            shorter["train"] += ["--rounds=1", "--samples=4", "--attacks=fgsm", "--no-report"]
        assert main(command + shorter.get(command[0], [])) == 0
    assert "probe" in Path("robustness.html").read_text()
    assert "AutoAttack for 2 classes" in Path("runs/study/report.html").read_text()
    assert "a sensitivity of 95%" in Path("runs/study/model.card.md").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="needs sh")
def test_interpreter_of_another_version_is_rejected_in_one_line():
    def check_interpreter(path):
        return subprocess.run(["sh", ROOT / "tools/find_python.sh", path], capture_output=True, text=True)

    assert check_interpreter(sys.executable).returncode == 0
    (message,) = check_interpreter("false").stderr.splitlines()
    assert f"needs Python {(ROOT / '.python-version').read_text().strip()}" in message


def test_generated_files_are_up_to_date():
    files = runpy.run_path(str(ROOT / "tools/generate.py"))["FILES"]
    for path, content in files.items():
        if path.suffix == ".py":  # the formatter may have wrapped its lines
            assert ast.dump(ast.parse(path.read_text())) == ast.dump(ast.parse(content()))
        else:
            assert path.read_text() == content()


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        names for extra, names in project["optional-dependencies"].items() if extra not in ("test", "lint")
    ]
    declared = {
        re.match(r"[\w-]+", name)[0] for names in (project["dependencies"], *extras) for name in names
    }
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        imported |= set(re.findall(r"(?m)^ *(?:from (\w+)[\w.]* import|import (\w+))", path.read_text()))
    modules = {"".join(pair) for pair in imported} - sys.stdlib_module_names - {"fedtemper"}
    installed = packages_distributions()
    names = {installed.get(module, [module])[0].lower().replace("_", "-") for module in modules}
    assert names - declared == set()


def test_library_call_restores_process_state():
    script = """
import logging, os, sys, torch, onnxruntime, sklearn.manifold, fedtemper, pyautoattack
def state():
    levels = [logging.getLogger(name).level for name in ("auto-attack", "torch.onnx", "")]
    variables = {name: value for name, value in os.environ.items() if "TORCH" not in name}
    return variables, sys.path[:], levels, torch.get_num_threads()
before = state()
run = fedtemper.train(model="own:build", rounds=1, samples=5, attacks="pgd", progress=False)
fedtemper.export(run, model="own:build")
from fedtemper.deploy import api, flower
from flwr.supercore import telemetry
assert state() == before and telemetry.FLWR_TELEMETRY_ENABLED == "0"
"""
    Path("own.py").write_text("from fedtemper.models.classic import build_mcmahan as build")
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


def test_imports_point_down_and_flower_stays_in_its_package():
    package = ROOT / "src/fedtemper"
    for path in set(package.rglob("*.py")) - set(package.glob("__*.py")):
        parts = path.relative_to(package).with_suffix("").parts
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = [
            f"{node.module}.{name.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom)
            for name in node.names
        ]
        imported += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
        above = LAYERS[: LAYERS.index(parts[0])] if parts[0] in LAYERS else LAYERS
        assert not [
            name for name in imported if name.startswith("fedtemper.") and name.split(".")[1] in above
        ], path
        assert parts[:2] == ("deploy", "flower") or not any(name.startswith("flwr") for name in imported), (
            path
        )
