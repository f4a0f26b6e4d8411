"""Every feature, on several kinds of input: computing in images/s, and commands by shell and by Python."""

import shutil
import subprocess
import sys
import threading

import numpy as np
import torch
from common import DEVICE, WORK, random_images, round_seconds, seconds
from PIL import Image

import fedtemper
from fedtemper.attacks.auto import AutoAttackStage
from fedtemper.attacks.standard import STANDARD_ATTACKS
from fedtemper.attacks.threat import ThreatModel
from fedtemper.data.dataset import Images
from fedtemper.evaluation.evaluator import Evaluator
from fedtemper.hardware import choose_precision, use_torch_threads
from fedtemper.models.profile import profile_model
from fedtemper.synthesis.gan import Gan

# A shape, any settings, and how many images make about a second of adversarial training.
SUBJECTS = {
    "grey 28": ((28, 28, 1), {}, 192),
    "colour 32": ((32, 32, 3), {}, 128),
    "colour 128": ((128, 128, 3), {}, 8),
    "resnet18, colour 32": ((32, 32, 3), {"model": "resnet18"}, 16),
}
MANY_STEPS = ("gear", "naivefat", "fedpgd", "fedtrades", "fedmart", "calfat")
DIRECTORY = WORK / "width"


def recipes(shape, overrides, count):
    for recipe in ("temper", *MANY_STEPS, "fedavg", "stratified"):
        data = random_images(count * (1 if recipe in MANY_STEPS else 8), shape, class_count=2)
        elapsed, images = round_seconds(
            data, recipe=recipe, clients=2, partition="iid", rounds=3, **overrides
        )
        yield recipe, f"{images / elapsed:,.0f}"


def gan(shape, overrides):
    if overrides:
        return ""
    device, images = torch.device(DEVICE), Images.from_store(*random_images(128, shape))
    model = Gan((shape[2], *shape[:2]), 10, 0, device, choose_precision(device))
    with use_torch_threads(1):
        times = [seconds(list, model.train(images, n, threading.Event())) for n in (1, 2)]
    return f"{len(images) / times[1]:,.0f}"


def attacks(run, shape):
    """With so small an epsilon nothing breaks, so every image takes every step."""
    model, stored = fedtemper.load_model(run), random_images(64, shape)[0]
    profile = profile_model(model, model.format, len(model.classes))
    with Evaluator(model, profile, model.format, torch.device(DEVICE)) as evaluator:
        images = Images.from_store(
            stored, evaluator.compute_logits(Images.from_store(stored, torch.zeros(64))).argmax(1)
        )
        everything = torch.ones(64, dtype=torch.bool)
        for name, attack in STANDARD_ATTACKS.items():
            elapsed = seconds(evaluator.compute_robust_mask, attack, images, everything, ThreatModel(1e-7), 0)
            yield name, f"{len(images) / elapsed:,.0f}"
        few = images.get_pixels(slice(16)).to(DEVICE), images.labels[:16].to(DEVICE)
        for stage in (AutoAttackStage("apgd-ce"), AutoAttackStage("square", queries=100)):
            elapsed = seconds(stage.compute_robust_mask, evaluator.model, *few, 10, ThreatModel(1e-7), 0)
            yield f"{stage.name}, 100 steps", f"{16 / elapsed:,.0f}"


def commands(shape, overrides):
    data, run = DIRECTORY / "images", DIRECTORY / "Python/train"
    for index, (image, label) in enumerate(zip(*random_images(200, shape), strict=True)):
        (data / str(int(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.squeeze(image.numpy())).save(data / f"{int(label)}/{index}.png")
    short = {"data": data, "rounds": 2, "clients": 2, **overrides}
    work = {
        "inspect": (fedtemper.inspect, [data], {}),
        "train": (fedtemper.train, [], short),
        "evaluate": (fedtemper.evaluate, [run], {}),
        "report": (lambda run, progress: fedtemper.write_report(run), [run], {}),
        "predict": (fedtemper.predict, [run, data], {}),
        "compare": (fedtemper.compare, [], short | {"seeds": "0,1"}),
    }
    for name, (function, arguments, settings) in work.items():
        outs = [{"out": DIRECTORY / way / name} if settings else {} for way in ("Python", "shell")]
        flags = [f"--{key}={value}" for key, value in (settings | outs[1]).items()]
        line = [sys.executable, "-m", "fedtemper", name, *arguments, *flags]
        python = seconds(function, *arguments, **settings, **outs[0], progress=False)
        yield name, f"{seconds(subprocess.run, line, capture_output=True, check=True):.1f} / {python:.1f}"


def print_table(title, columns):
    print(f"\n| {title} | " + " | ".join(SUBJECTS) + " |\n|---|" + "--:|" * len(SUBJECTS))
    for row in columns[0]:
        print(f"| {row} | " + " | ".join(column[row] for column in columns) + " |")


def main():
    computing, waiting = [], []
    for shape, overrides, count in SUBJECTS.values():
        shutil.rmtree(DIRECTORY, ignore_errors=True)
        waiting.append(dict(commands(shape, overrides)))
        speeds = [*recipes(shape, overrides, count), ("GAN, one core", gan(shape, overrides))]
        computing.append(dict([*speeds, *attacks(DIRECTORY / "Python/train", shape)]))
    print_table("images/s", computing)
    print_table("s, shell / Python", waiting)


if __name__ == "__main__":
    main()
