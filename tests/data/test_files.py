import os
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import list_contents, load_test_data, make_random_image, save_image
from PIL import Image

import fedtemper
from fedtemper import UsageError
from fedtemper.data import cache, decoded_image

EXPECTED = sorted((["cat", "dog"][n % 2], make_random_image(n).tobytes()) for n in range(10))


@pytest.fixture
def scans():
    for n in range(10):
        save_image(Path("scans", ["cat", "dog"][n % 2], f"{n}.png"), make_random_image(n))
    return Path("scans")


def get_only_image(**settings):
    dataset = load_test_data("scans", **settings)
    return dataset.get_all_images().get_pixels()[0, 0].numpy(), dataset.format


def test_class_directories_ignore_system_files(scans):
    for name in (".DS_Store", "cat/._0.png", "cat/Thumbs.db", "__MACOSX/cat/0.png", "dog/notes.txt"):
        (scans / name).parent.mkdir(parents=True, exist_ok=True)
        (scans / name).write_text("litter")
    (scans / "dog/1.png").rename(scans / "dog/1.PNG")
    assert list_contents(load_test_data(scans)) == EXPECTED
    summary = fedtemper.inspect(scans)
    assert summary["classes"] == {"cat": 5, "dog": 5}
    assert summary["splits"]["test"] == {"cat": 1, "dog": 1}
    assert summary["pixel_mean"] == pytest.approx(np.mean([make_random_image(n) for n in range(10)]) / 255)
    assert "Not images, so not read: 1 x .txt." in summary["notes"]


def test_split_directories_are_kept():
    for n in range(10):
        split = "Training" if n < 6 else "val" if n < 8 else "TEST"
        save_image(Path("scans", split, ["cat", "dog"][n % 2], f"{n}.png"), make_random_image(n))
    dataset = load_test_data("scans")
    assert [len(part) for part in dataset.splits.values()] == [6, 2, 2]
    assert list_contents(dataset) == EXPECTED


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["loose.png"], "in none: .*loose.png"),
        (["cat/train/a.png", "cat/test/b.png"], "both split"),
        (["test/cat/a.png"], "both split"),
    ],
)
def test_unclear_layouts_are_rejected(scans, extra, message):
    for name in extra:
        save_image(scans / name, make_random_image(50))
    with pytest.raises(UsageError, match=message):
        load_test_data(scans)


def test_unreadable_images_are_listed_together(scans):
    (scans / "cat/0.png").write_text("not an image")
    (scans / "dog/1.png").write_bytes((scans / "dog/1.png").read_bytes()[:70])
    with pytest.raises(UsageError, match=r"(?s)Cannot read 2 .*0\.png.*1\.png"):
        load_test_data(scans)


def test_image_over_limit_is_rejected_from_its_header(scans, monkeypatch):
    monkeypatch.setattr(decoded_image, "MAX_PIXELS", 63)
    with pytest.raises(UsageError, match="over the limit"):
        load_test_data(scans)


def test_second_load_decodes_nothing_until_file_changes(scans, monkeypatch):
    load_test_data(scans)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "read_image", None)
        assert list_contents(load_test_data(scans)) == EXPECTED
    before = (scans / "cat/0.png").stat()
    save_image(scans / "cat/0.png", make_random_image(77))
    os.utime(scans / "cat/0.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ("cat", make_random_image(77).tobytes()) in list_contents(load_test_data(scans))


def test_mixed_sizes_and_modes_share_one_format():
    for n, (mode, side) in enumerate([("L", 300), ("RGB", 400), ("RGBA", 500), ("P", 20), ("LA", 900)]):
        Path("scans/a").mkdir(parents=True, exist_ok=True)
        Image.new("L", (side, side // 2), 102).convert(mode).save(f"scans/a/{n}.png")
    dataset = load_test_data("scans")
    assert dataset.format.shape == (3, 64, 128)
    assert dataset.train.store.unique().tolist() == [102]
    assert load_test_data("scans", image_size=16, channels=1).train.store.shape == (5, 16, 16, 1)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_exif_rotation_is_applied(suffix):
    upright, exif = make_random_image(0, (8, 12)), Image.Exif()
    exif[0x0112] = 6
    save_image(Path(f"scans/a/0.{suffix}"), np.rot90(upright), exif=exif, lossless=True)
    np.testing.assert_allclose(get_only_image()[0], upright / 255, atol=1e-6)


@pytest.mark.parametrize(("suffix", "top"), [("png", 65535), ("tif", 65535), ("png", 4095)])
def test_16_bit_images_are_not_clipped(suffix, top):
    values = np.linspace(0, top, 64).astype(np.uint16).reshape(8, 8)
    save_image(Path(f"scans/a/0.{suffix}"), values)
    pixels, chosen = get_only_image()
    assert chosen.window == (0, top)
    np.testing.assert_allclose(pixels, values / top, atol=5e-4)
    np.testing.assert_allclose(
        get_only_image(window="100,1100")[0], ((values - 100.0) / 1000).clip(0, 1), atol=5e-4
    )


def test_format_does_not_change_split(scans):
    formats = ({}, {"image_size": 20}, {"channels": 3})
    assert (
        len(
            {
                tuple(load_test_data(scans, test_fraction=0.4, **overrides).test.rows.tolist())
                for overrides in formats
            }
        )
        == 1
    )


def test_grey_image_saved_in_colour_is_duplicate(scans):
    save_image(scans / "cat/copy.png", np.dstack([make_random_image(0)] * 3))
    assert "Exact duplicates of other images: 1." in load_test_data(scans).notes


def test_float_files_share_one_scale():
    for n, peak in enumerate([1, 1.4]):
        save_image(Path(f"scans/a/{n}.tif"), np.where(np.eye(8), peak, 0.75).astype(np.float32))
    assert load_test_data("scans").train.store[:, 0, 1, 0].tolist() == [0.5, 0.5]


def test_class_may_be_called_valid(scans):
    (scans / "cat").rename(scans / "valid")
    assert load_test_data(scans).classes == ("dog", "valid")


def test_one_file_on_another_scale_does_not_blacken_rest():
    for n, factor in enumerate([16, 16, 16, 256]):
        save_image(Path(f"scans/a/{n}.png"), make_random_image(n).astype(np.uint16) * factor)
    with pytest.raises(UsageError, match=r"3\.png reaches"):
        load_test_data("scans")


def test_duplicates_with_conflicting_labels_are_reported(scans):
    save_image(scans / "dog/copy.png", make_random_image(0))
    assert "Identical, but labelled differently: 0.png and copy.png." in fedtemper.inspect(scans)["notes"]


@pytest.mark.parametrize("name", ["pixels.npy", "hashes.npy", "signatures.npy", "facts.json", "index.json"])
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-40] + bytes(40), None])
def test_corrupt_cache_is_rebuilt(scans, monkeypatch, name, damage):
    monkeypatch.setenv("FEDTEMPER_CACHE", "cache")
    before = load_test_data(scans).compute_fingerprint()
    (part,) = Path("cache").glob(f"images/*/{name}")
    part.write_bytes(damage(part.read_bytes())) if damage else part.unlink()
    assert (list_contents(load_test_data(scans)), load_test_data(scans).compute_fingerprint()) == (
        EXPECTED,
        before,
    )


def test_cache_is_mapped_read_only_so_that_it_may_exceed_memory(scans):
    dataset = load_test_data(scans)
    (mapping,) = {
        line.split()[1] for line in Path("/proc/self/maps").read_text().splitlines() if "pixels.npy" in line
    }
    assert (mapping, len(dataset.images)) == ("r--s", 10)


@pytest.mark.parametrize(("ink", "expected"), [(0, 255 - make_random_image(0)), (255, make_random_image(0))])
def test_transparent_background_keeps_foreground_visible(ink, expected):
    save_image(Path("scans/a/0.png"), np.dstack([np.full((8, 8, 3), ink, np.uint8), make_random_image(0)]))
    np.testing.assert_allclose(get_only_image()[0], expected / 255, atol=1e-6)


@pytest.mark.parametrize("kind", ["png", "tif", "planar.tif", "jp2", "ppm"])
def test_16_bit_colour_keeps_its_depth(kind):
    values = make_random_image(0, (8, 10, 3)).astype(np.uint16) * 16 + 3
    path = Path(f"scans/a/0.{kind}")
    path.parent.mkdir(parents=True)
    if kind == "planar.tif":
        tifffile.imwrite(path, values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    elif kind == "tif":
        tifffile.imwrite(path, values, photometric="rgb", compression="lzw")
    elif kind == "ppm":
        path.write_bytes(b"P6 10 8 4095\n" + values.astype(">u2").tobytes())
    else:
        path.write_bytes(
            imagecodecs.png_encode(values) if kind == "png" else imagecodecs.jpeg2k_encode(values)
        )
    np.testing.assert_allclose(load_test_data("scans").images.get_stored()[0], values / 4095, atol=5e-4)


@pytest.mark.parametrize("top", [255, 4095, 65535])
def test_white_is_zero_is_inverted_within_range_in_use(top):
    values = np.linspace(0, top, 64).astype(np.uint8 if top == 255 else np.uint16).reshape(8, 8)
    Path("scans/a").mkdir(parents=True)
    tifffile.imwrite("scans/a/0.tif", values, photometric="miniswhite")
    np.testing.assert_allclose(get_only_image()[0], 1 - values / top, atol=5e-4)


def test_thumbnail_is_no_second_frame():
    image = Image.fromarray(make_random_image(0))
    Path("scans/a").mkdir(parents=True)
    image.save("scans/a/0.tif", save_all=True, append_images=[image.resize((4, 4))])
    np.testing.assert_allclose(get_only_image()[0], make_random_image(0) / 255, atol=1e-6)
    image.save("scans/a/0.tif", save_all=True, append_images=[image])
    with pytest.raises(UsageError, match="2 frames"):
        load_test_data("scans")
