"""The built-in public data sets, from their official files."""

import pickle
import tarfile
from pathlib import Path

import numpy as np

from fedtemper.config.sources import SOURCES, compute_md5, find_official_idx_files
from fedtemper.data.readers.idx import read_idx
from fedtemper.errors import FedtemperError, UsageError
from fedtemper.host import silence_logger
from fedtemper.progress import Progress
from fedtemper.storage import exists, get_cache_directory

Arrays = dict[str, np.ndarray]
_FASHION = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


def _read_idx(files: list[Path]) -> Arrays:
    names = ("train_images", "train_labels", "test_images", "test_labels")
    return dict(zip(names, map(read_idx, files), strict=True))


def _read_fashion(files: list[Path]) -> Arrays:
    return {**_read_idx(files), "classes": np.array(_FASHION.split(","))}


def _read_cifar(files: list[Path]) -> Arrays:
    # These are pickles, which is safe only because the archive has passed its checksum.
    members = {}
    with tarfile.open(files[0]) as archive:
        for member in archive:
            name = Path(member.name).name
            is_required = name.startswith(("data_batch", "train", "test")) or name.endswith("meta")
            if is_required and (file := archive.extractfile(member)):
                members[name] = pickle.load(file, encoding="latin1")
    meta = members.get("batches.meta") or members["meta"]
    fine = "fine_" if "fine_label_names" in meta else ""
    arrays = {"classes": np.array(meta[f"{fine}label_names"])}
    for split, prefix in (("train", ("data_batch", "train")), ("test", ("test",))):
        batches = [members[name] for name in sorted(members) if name.startswith(prefix)]
        images = np.concatenate([batch["data"] for batch in batches])
        arrays[f"{split}_images"] = images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        arrays[f"{split}_labels"] = np.concatenate([batch[f"{fine}labels"] for batch in batches])
    return arrays


def _read_svhn(files: list[Path]) -> Arrays:
    from scipy.io import loadmat

    arrays = {}
    for split, path in zip(("train", "test"), files, strict=True):
        contents = loadmat(path)
        arrays[f"{split}_images"] = contents["X"].transpose(3, 0, 1, 2)
        arrays[f"{split}_labels"] = contents["y"] % 10  # the digit 0 has label 10
    return arrays


_READERS = {
    "mnist": _read_idx,
    "fashion-mnist": _read_fashion,
    "cifar10": _read_cifar,
    "cifar100": _read_cifar,
    "svhn": _read_svhn,
}


def read_built_in(name: str, directory: str | None, progress: Progress) -> Arrays:
    if name == "digits":
        return _load_digits()
    source = SOURCES[name]
    if directory and (files := find_official_idx_files(Path(directory), source)):
        return _READERS[name](files)
    if directory:
        return _READERS[name]([_verify_file(Path(directory) / file, md5) for file, md5 in source.md5.items()])
    return _READERS[name]([_download(name, file, progress) for file in source.md5])


def _load_digits() -> Arrays:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return {"images": digits.images / 16, "labels": digits.target}


def _verify_file(path: Path, md5: str) -> Path:
    if not path.is_file():
        raise UsageError(f"{path} is missing. Put the official file there, or leave out --data-dir.")
    if compute_md5(path) != md5:
        raise UsageError(f"{path} fails its checksum (md5 {md5}). Download the official file again.")
    return path


def _download(name: str, file: str, progress: Progress) -> Path:
    """Download `file` of the built-in set `name` into the cache, verify its checksum, and return its path."""
    import pooch

    source, directory = SOURCES[name], get_cache_directory("downloads") / name
    if not exists(directory / file):
        progress.print_note(f"Downloading {source.address}{file}")
    try:
        with silence_logger(pooch.get_logger()):
            return Path(pooch.retrieve(source.address + file, f"md5:{source.md5[file]}", file, directory))
    except (OSError, ValueError) as error:
        cause = "it failed its checksum" if type(error) is ValueError else type(error).__name__
        raise FedtemperError(
            f"Cannot download {source.address}{file} ({cause}). "
            f"Try again, or put {', '.join(source.md5)} in a directory and pass it as --data-dir."
        ) from None
