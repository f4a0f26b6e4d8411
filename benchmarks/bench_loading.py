"""Reading a directory of 64x64 colour JPEGs: the first time, and again from the cache."""

import os
import shutil

import numpy as np
from common import WORK, peak_memory, seconds
from PIL import Image

from fedtemper.config.settings import DataSettings
from fedtemper.data.loading import load_dataset


def _load(count, is_first):
    directory = WORK / f"images-{count}"
    if not (directory / f"9/{count - 1}.jpg").exists():
        rng = np.random.default_rng(0)
        for index in range(count):
            path = directory / f"{index % 10}/{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((64, 64)).save(path)
    if is_first:
        shutil.rmtree(f"{os.environ['FEDTEMPER_CACHE']}/images", ignore_errors=True)
    return seconds(lambda: load_dataset(DataSettings(data=str(directory)))), peak_memory()


def first_10k():
    return _load(10_000, True)


def second_10k():
    return _load(10_000, False)


def first_100k():
    return _load(100_000, True)


def second_100k():
    return _load(100_000, False)
