"""Reproduces docs/performance.md: python benchmarks/run.py [BENCHMARK...] [--repeats 3]

Each contender runs in a fresh process, in turn, on all cores, after a warm-up.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

HERE = Path(__file__).parent
PEERS = HERE / ".peers"
PEER_PACKAGES = ["adversarial-robustness-toolbox==1.20.1", "foolbox==3.3.4"]
# These two would bring torchvision and experiment trackers, which the timed code never calls.
PEERS_WITHOUT_DEPENDENCIES = ["fluke-fl==0.8.1", "torchattacks==3.5.1"]
THEIR_DEPENDENCIES = [
    "cerberus",
    "diskcache",
    "hydra-core",
    "pandas",
    "psutil",
    "seaborn",
    "torchmetrics",
    "typer",
]
NEED_PEERS = {"fluke", "art", "foolbox", "torchattacks"}
ENVIRONMENT = os.environ | {
    "WANDB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "FEDTEMPER_CACHE": str(HERE / ".work/cache"),
}

# For each benchmark: its unit, and its contenders. Ratios are to the first.
BENCHMARKS = {
    "training": (
        "images/s",
        ["fedtemper", "fedtemper_float32", "plain_loop", "plain_loop_bfloat16", "fluke", "art"],
    ),
    "attacks": ("images/s", ["fedtemper", "foolbox", "torchattacks"]),
    "verdict": ("images/s", ["triage", "whole_evaluation", "pyautoattack"]),
    "privacy": (
        "images/s",
        [
            "fedtemper",
            "fedtemper_float32",
            "opacus_hooks",
            "opacus_ghost",
            "opacus_hooks_bfloat16",
            "opacus_ghost_bfloat16",
        ],
    ),
    "gan": ("images/s", ["fedtemper", "plain_loop"]),
    "clients": ("s a round", ["five", "hundred", "thousand"]),
    "loading": ("s", ["first_10k", "second_10k", "first_100k", "second_100k"]),
    "deployment": ("s a round", ["ten_sites", "ten_plain_sites"]),
    "masking": ("s", ["fedtemper", "flower"]),
    "commands": ("s", ["help", "mistyped_flag"]),
}


def peers_python() -> Path:
    """An environment of the peers' own, which sees this one's torch so that all use the same build."""
    python = PEERS / "bin/python"
    if not (PEERS / "ready").exists():
        venv.create(PEERS, with_pip=True, clear=True)
        local = sysconfig.get_path("purelib")
        (next(PEERS.glob("lib/*/site-packages")) / "shared.pth").write_text(
            f"import site; site.addsitedir({local!r})"
        )
        for packages in (PEER_PACKAGES + THEIR_DEPENDENCIES, ["--no-deps", *PEERS_WITHOUT_DEPENDENCIES]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (PEERS / "ready").touch()
    return python


def measure(benchmark: str, contender: str) -> tuple[float, str]:
    python = peers_python() if contender in NEED_PEERS else sys.executable
    script = f"import json, bench_{benchmark} as b; print(json.dumps(b.{contender}()))"
    done = subprocess.run(
        [python, "-c", script], cwd=HERE, env=ENVIRONMENT, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help=", ".join([*BENCHMARKS, "width"]))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", help="contenders to run, with commas between")
    options = parser.parse_args()

    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{platform.machine()}, {torch.get_num_threads()} cores, {gpu}, torch {torch.__version__}")
    for name in options.benchmarks or [*BENCHMARKS, "width"]:
        if name == "width":  # it has no contenders, and prints its own tables
            subprocess.run([sys.executable, "bench_width.py"], cwd=HERE, env=ENVIRONMENT, check=True)
            continue
        unit, contenders = BENCHMARKS[name]
        contenders = [item for item in contenders if not options.only or item in options.only.split(",")]
        rounds = [{item: measure(name, item) for item in contenders} for _ in range(options.repeats)]
        values = {item: [results[item][0] for results in rounds] for item in contenders}
        first = statistics.median(values[contenders[0]])
        print(f"\n| {name} | {unit} (range) | first is faster by | |\n|---|--:|--:|---|")
        for item, measured in values.items():
            median = statistics.median(measured)
            ratio = first / median if unit == "images/s" else median / first
            spread = f"{min(measured):.4g} to {max(measured):.4g}"
            print(f"| {item} | {median:.4g} ({spread}) | {ratio:.2f}x | {rounds[-1][item][1]} |", flush=True)


if __name__ == "__main__":
    main()
