"""The official files of the built-in data sets."""

import bz2
import gzip
import hashlib
import lzma
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from fedtemper.errors import UsageError

_IDX_NAME = re.compile(r"(.*(?:ubyte|idx\d?))(\.(?:gz|bz2|xz|zip))?")


@dataclass(frozen=True)
class Source:
    address: str
    md5: dict[str, str]
    unpacked_md5: tuple[str, ...] = ()  # of the same files, for a copy that was packed another way


SOURCES = {
    "mnist": Source(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        (
            "6bbc9ace898e44ae57da46a324031adb",
            "a25bea736e30d166cdddb491f175f624",
            "2646ac647ad5339dbf082846283269ea",
            "27ae3e4e09519cfbb04c329615203637",
        ),
    ),
    "fashion-mnist": Source(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": Source(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    ),
    "cifar100": Source(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
    ),
    "svhn": Source(
        "http://ufldl.stanford.edu/housenumbers/",
        {
            "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
            "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
        },
    ),
}


def compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "md5").hexdigest()


def detect_official_set(directory: Path) -> str | None:
    """Return the name of the built-in set whose official files `directory` holds, or None."""
    for name, source in SOURCES.items():
        file, md5 = next(iter(source.md5.items()))
        if (directory / file).is_file() and compute_md5(directory / file) == md5:
            return name
        if find_official_idx_files(directory, source):
            return name
    return None


def find_official_idx_files(directory: Path, source: Source) -> list[Path] | None:
    """Return the files of `source` in `directory`, even if they were unpacked or recompressed, or None."""
    result = (
        {normalize_idx_name(path): path for path in list_idx_files(directory)} if source.unpacked_md5 else {}
    )
    files = [result.get(normalize_idx_name(Path(name))) for name in source.md5]
    for path, name, md5 in zip(files, source.md5, source.unpacked_md5, strict=False):
        if not (
            path
            and (
                compute_md5(path) == source.md5[name]
                or hashlib.md5(read_decompressed(path)).hexdigest() == md5
            )
        ):
            return None
    return [path for path in files if path] or None


def normalize_idx_name(path: Path) -> str:
    """Return the IDX name of `path` without its compression suffix, or "" if it is not an IDX name."""
    match = _IDX_NAME.fullmatch(path.name.lower())
    return match[1].replace(".", "-") if match and not path.name.startswith(".") else ""


def list_idx_files(directory: Path) -> list[Path]:
    """Return the IDX files in `directory`, in its `raw`, and in subdirectories that have an IDX name."""
    if not directory.is_dir():
        return []
    entries = sorted(path for path in directory.iterdir() if normalize_idx_name(path) or path.name == "raw")
    inner = [path for entry in entries if entry.is_dir() for path in sorted(entry.iterdir())]
    return [path for path in entries + inner if normalize_idx_name(path) and path.is_file()]


def read_decompressed(path: Path) -> bytes:
    """Return the decompressed content of `path`. The format comes from its magic bytes, not its suffix."""
    content = path.read_bytes()
    try:
        if content.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                return archive.read(max(archive.infolist(), key=lambda member: member.file_size))
        for start, module in ((b"\x1f\x8b", gzip), (b"BZh", bz2), (b"\xfd7zXZ", lzma)):
            if content.startswith(start):
                return module.decompress(content)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise UsageError(f"{path} is damaged ({error}). Copy it again.") from None
    return content
