"""Eager against compiled training, and GEAR against plain PyTorch loops: python benchmarks/bench_compile.py

It runs on a GPU if there is one, with an empty compiler cache, and prints a Markdown table.
"""

import os
import platform
import statistics
import tempfile

import bench_training
import torch
from common import DEVICE, random_images, time_rounds

IS_GPU = DEVICE == "cuda"
WORKLOADS = {
    "`gear`, `cnn`": {"recipe": "gear", "augment": "none"},
    "`temper`, `tempernet-medium`": {"model": "tempernet-medium"},
}
if IS_GPU:
    WORKLOADS["`temper`, `tempernet-large`, batch 512"] = {
        "model": "tempernet-large",
        "batch_size": 512,
        "round_images": 20_000,
    }


def measure_training(**settings) -> tuple[float, float]:
    """Return the steady-state images per second, and the additional seconds that the first round took."""
    (first_seconds, first_images), *later = time_rounds(random_images(bench_training.IMAGES), 4, **settings)
    throughput = statistics.median(image_count / duration for duration, image_count in later)
    return throughput, first_seconds - first_images / throughput


def main() -> None:
    hardware = torch.cuda.get_device_name() if IS_GPU else f"{torch.get_num_threads()} CPU cores"
    print(f"{hardware}, torch {torch.__version__}, Python {platform.python_version()}\n")
    print("| Images/s | Eager | `--compile` | Ratio | Compilation |\n|---|--:|--:|--:|--:|")
    for name, settings in WORKLOADS.items():
        eager, _ = measure_training(**settings, compile=False)
        compiled, startup_seconds = measure_training(**settings, compile=True)
        cells = f"{eager:,.0f} | {compiled:,.0f} | {compiled / eager:.2f}x | {startup_seconds:.0f} s"
        print(f"| {name} | {cells} |", flush=True)
    for name, use_bfloat16 in (("float32", False), ("bfloat16, channels-last", True)):
        if IS_GPU or not use_bfloat16:
            throughput, _ = bench_training.plain_loop(use_bfloat16)
            print(f"| GEAR as a plain loop, {name} | {throughput:,.0f} | | | |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory
        main()
