"""Real sites on loopback, with the default model for 32x32 colour images and next to no training.

The value is a whole round's time, so it bounds the overhead from above.
"""

import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from common import WORK, random_images

from fedtemper import Run
from fedtemper.deploy import api

DIRECTORY = WORK / "deployment"


def _megabytes_in_memory(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def _usage(coordinator, site):
    (superlink,) = Path(f"/proc/{coordinator.pid}/task/{coordinator.pid}/children").read_text().split()
    disk = subprocess.run(["du", "-sm", DIRECTORY], capture_output=True, text=True).stdout.split()[0]
    memory = "/".join(f"{_megabytes_in_memory(pid):.0f}" for pid in (coordinator.pid, superlink, site.pid))
    return f"{memory} MB, disk {disk} MB"


def _deploy(sites, rounds, secure=True):
    shutil.rmtree(DIRECTORY, ignore_errors=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        api.init(DIRECTORY / "hub", address=f"127.0.0.1:{probe.getsockname()[1]}")
    images, labels = (tensor.numpy() for tensor in random_images(64))
    np.savez(
        DIRECTORY / "data.npz",
        x_train=images[:32],
        y_train=labels[:32],
        x_test=images[32:],
        y_test=labels[32:],
    )

    def start(*arguments):
        command = [sys.executable, "-m", "fedtemper", *arguments, "--threads", "1"]
        return subprocess.Popen(command, cwd=DIRECTORY, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    for index in range(sites):
        api.invite(DIRECTORY / "hub", f"s{index}", out=DIRECTORY / f"s{index}.invite")
    flags = (
        f"--out run --rounds {rounds} --epsilon 0 --eval-every {rounds} --{'' if secure else 'no-'}secure-sum"
    )
    processes = [start("coordinator", "serve", "hub", *flags.split())]
    local = ["--data", "data.npz", "--allow-plain"]
    processes += [start("site", "join", f"s{index}.invite", *local) for index in range(sites)]
    run, usage = Run(DIRECTORY / "run"), []
    try:
        for mark in (rounds // 5, rounds - 2):
            while len(run.metrics()) < mark and processes[0].poll() is None:
                time.sleep(0.5)
            usage.append(f"round {mark}: {_usage(*processes[:2])}")
        assert [process.wait() for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    remark = "memory of coordinator/SuperLink/site at " + "; ".join(usage)
    return statistics.median(line["seconds"] for line in run.metrics()), remark


def ten_sites():
    return _deploy(10, 40)


def ten_plain_sites():
    return _deploy(10, 40, secure=False)
