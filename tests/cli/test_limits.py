"""Oversized input gets a usage error, and users' text stays text."""

import io
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from helpers import QUICK, list_rows, make_linear_model, make_random_image, save_image

import fedtemper
from fedtemper.cli import main
from fedtemper.data.decode import ImageFile, decode_pixels
from fedtemper.data.signatures import compute_harmonics


def write_oversized_inputs():
    Path("nested.jsonl").write_text('{"file":"0.png","label":' + "[" * 200_000 + "]" * 200_000 + "}\n")
    Path("nested.toml").write_text("rounds = " + "[" * 5000 + "]" * 5000)
    Path("nested", *["a"] * 200).mkdir(parents=True)
    np.savez("small.npz", images=make_random_image(0, (50, 8, 8)), labels=np.arange(50) % 2)
    np.savez("large.npz", labels=np.arange(10) % 2)
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**7, 256, 256)}
    np.lib.format.write_array_header_1_0(content := io.BytesIO(), header)
    with zipfile.ZipFile("large.npz", "a") as archive:
        archive.writestr("images.npy", content.getvalue())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect nested.jsonl", "nested.jsonl"),
        ("train --config nested.toml", "nested.toml"),
        ("inspect nested", "directories deep"),
        ("inspect large.npz", "declares the shape"),
        ("inspect small.npz --image-size 4096", "would enlarge"),
        ("inspect small.npz --image-size 1024 --channels 4096", "GiB"),
        ("train --rounds 1000000000", "--rounds"),
        ("train --local-steps 1000000000", "--local-steps"),
        ("train --threads 1000000", "--threads"),
        ("train --epsilon 1e999999999", "--epsilon"),
    ],
)
def test_oversized_input_is_usage_error(command, message, capsys, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 2**33}))
    write_oversized_inputs()
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_failed_allocation_is_usage_error():
    np.savez("many.npz", images=make_random_image(0, (4000, 8, 8)), labels=np.arange(4000) % 2)
    command = f'ulimit -d {3 * 2**20}; exec "$0" -m fedtemper inspect many.npz --image-size 1024'
    process = subprocess.run(["bash", "-c", command, sys.executable], capture_output=True, text=True)
    assert (process.returncode, "--image-size" in process.stderr) == (2, True)


def test_transparent_image_needs_few_times_its_size():
    layers = np.full((4000, 4000, 4), 64, np.uint8)
    layers[0, 1] = 0
    save_image(Path("large.png"), layers, compress_level=1)
    tracemalloc.start()
    pixels = decode_pixels(ImageFile("large.png"))
    compute_harmonics(pixels[None])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * layers.nbytes
    assert (pixels[0, 0].tolist(), pixels[0, 1].tolist()) == ([207] * 3, [255] * 3)


@pytest.mark.parametrize("stray_cell", ["Z1048576", "XFD1048576", "XFD3"])
def test_stray_cell_changes_nothing(stray_cell):
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet.append(["file", "label", "patient"])
    for index in range(20):
        save_image(Path(f"{index}.png"), make_random_image(index))
        sheet.append([f"{index}.png", index // 2 % 2, None if index % 2 else index])
    for row in range(2, 22, 2):
        sheet.merge_cells(f"C{row}:C{row + 1}")
    workbook.save("clean.xlsx")
    sheet[stray_cell] = " "
    workbook.save("stray.xlsx")
    assert list_rows("stray.xlsx") == list_rows("clean.xlsx")
    sheet["A900000"], sheet["B900000"] = "absent.png", 1
    workbook.save("stray.xlsx")
    with pytest.raises(fedtemper.UsageError, match="row 900000: absent"):
        list_rows("stray.xlsx")


def test_control_characters_and_markdown_in_names_stay_text(capsys):
    names = ["_a_ ~~b~~ [x](http://y) #1", "c\x1b[31m\x9b\u202e"]
    np.savez("data.npz", images=make_random_image(0, (40, 8, 8)), labels=np.arange(40) % 2, classes=names)
    save_image(Path("\x1b]0;title\x07.png"), make_random_image(0))
    run = fedtemper.train(
        **QUICK | {"model": make_linear_model, "clients": 1, "progress": True}, data="data.npz"
    )
    for command in (
        "inspect data.npz",
        "inspect data.npz --list",
        "train --data data.npz --positive-class z",
        f"resume {run.path} --model helpers:make_linear_model",
        f"predict {run.path} . --model helpers:make_linear_model",
    ):
        main(command.split())
    output = "".join(capsys.readouterr())
    card = fedtemper.export(run, model=make_linear_model).with_suffix(".card.md").read_text()
    assert r"c\x1b[31m\x9b\u202e" in output
    assert not set(output + card + run.predictions_file.read_text()) & set("\x1b\x07\x9b\u202e")
    assert r"\_a\_ \~\~b\~\~ \[x\](http\://y) \#1" in card
