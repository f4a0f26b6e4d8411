import gzip
import io
import pickle
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from helpers import load_test_data, make_random_image
from scipy.io import savemat

from fedtemper import FedtemperError, UsageError
from fedtemper.config.resolve import merge_settings
from fedtemper.config.sources import SOURCES, Source, compute_md5

GRAY, COLOR = make_random_image(0, (4, 28, 28)), make_random_image(1, (4, 32, 32, 3))


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves the files in `official/` on loopback, as a built-in set's."""
    directory = tmp_path / "official"
    directory.mkdir()
    monkeypatch.setenv("FEDTEMPER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def publish(name, *contents):
            files = list(SOURCES[name].md5)
            for file, content in zip(files, contents, strict=True):
                (directory / file).write_bytes(content)
            address = f"http://127.0.0.1:{server.server_port}/"
            monkeypatch.setitem(
                SOURCES, name, Source(address, {file: compute_md5(directory / file) for file in files})
            )
            return directory

        yield publish
        server.shutdown()


def encode_idx(array):
    return gzip.compress(
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    )


MNIST = [
    encode_idx(GRAY[:3]),
    encode_idx(np.uint8([0, 1, 1])),
    encode_idx(GRAY[3:]),
    encode_idx(np.uint8([1])),
]


def test_download_is_cached(publish):
    directory = publish("mnist", *MNIST)
    assert np.array_equal(load_test_data("mnist").train.get_stored()[..., 0], GRAY[:3])
    for file in directory.iterdir():
        file.unlink()
    assert load_test_data("mnist").test.labels.tolist() == [1]


def test_directory_of_official_files_is_built_in_set(publish):
    directory = publish("fashion-mnist", *MNIST)
    assert merge_settings({"data": directory}) == {"data": "fashion-mnist", "data_dir": str(directory)}
    assert load_test_data(directory).classes[:2] == ("T-shirt/top", "Trouser")


def test_file_that_fails_its_checksum_is_not_opened(publish):
    directory = publish("cifar10", b"good")
    (directory / "cifar-10-python.tar.gz").write_bytes(b"tampered")
    with pytest.raises(FedtemperError, match="checksum"):
        load_test_data("cifar10")
    with pytest.raises(UsageError, match="checksum"):
        load_test_data("cifar10", data_dir=directory)


@pytest.mark.parametrize(
    ("name", "files", "fine"),
    [
        ("cifar10", ("data_batch_1", "test_batch", "batches.meta"), ""),
        ("cifar100", ("train", "test", "meta"), "fine_"),
    ],
)
def test_cifar_planes_become_colour_images_in_declared_class_order(publish, name, files, fine):
    planes = COLOR.transpose(0, 3, 1, 2).reshape(4, -1)
    members = (
        {"data": planes[:3], f"{fine}labels": [1, 0, 1]},
        {"data": planes[3:], f"{fine}labels": [0]},
        {f"{fine}label_names": ["zebra", "ant"]},
    )
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for file, member in zip(files, map(pickle.dumps, members), strict=True):
            info = tarfile.TarInfo(f"cifar/{file}")
            info.size = len(member)
            archive.addfile(info, io.BytesIO(member))
    publish(name, content.getvalue())
    dataset = load_test_data(name)
    assert (dataset.classes, dataset.train.labels.tolist()) == (("zebra", "ant"), [1, 0, 1])
    assert np.array_equal(dataset.train.get_stored(), COLOR[:3])


def test_svhn_label_ten_is_digit_zero(publish):
    content = io.BytesIO()
    savemat(content, {"X": COLOR.transpose(1, 2, 3, 0), "y": np.uint8([[10], [1], [10], [2]])})
    publish("svhn", content.getvalue(), content.getvalue())
    dataset = load_test_data("svhn")
    assert (dataset.classes, dataset.train.labels.tolist()) == (("0", "1", "2"), [0, 1, 0, 2])
    assert np.array_equal(dataset.test.get_stored(), COLOR)
