"""High-bit-depth images on different intensity scales."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    QUICK,
    load_test_data,
    make_dicom,
    make_linear_model,
    make_random_image,
    save_dicom,
    save_image,
)

import fedtemper
from fedtemper import UsageError

TINY = QUICK | {"model": make_linear_model, "clients": 1, "attacks": "fgsm", "rounds": 1}


def write_scans(directory, factors, start=0):
    for n, factor in enumerate(factors, start):
        values = make_random_image(n) * np.float32(factor)
        is_whole = factor >= 1
        save_image(Path(directory, str(n % 3), f"{n}.tif"), values.astype(np.uint16) if is_whole else values)
    return directory


@pytest.mark.parametrize(
    "factors",
    [[16] * 8 + [257] * 12, [16] + [257] * 19, [16] * 10 + [64] * 10, [1 / 255] * 3 + [16] * 17],
    ids=["12 bits among 16", "one dark file", "12 bits among 14", "floats among integers"],
)
def test_mixed_scales_are_rejected_unless_window_is_given(factors):
    with pytest.raises(UsageError, match=r"different intensity scales.*--window"):
        load_test_data(write_scans("scans", factors))
    assert load_test_data("scans", window="0,65535").format.window == (0, 65535)


def test_dark_and_blank_images_of_one_scale_are_not_rejected():
    write_scans("scans", np.geomspace(2, 16, 30))
    save_image(Path("scans/0/blank.png"), np.zeros((8, 8), np.uint16))
    assert load_test_data("scans").format.window == (0, 4095)


@pytest.mark.parametrize(("trained", "given"), [(257, 16), (257, 1 / 255), (16, 1 / 255), (16, 257)])
def test_model_rejects_images_on_another_scale_in_predict_evaluate_and_init(trained, given):
    run = fedtemper.train(**TINY, data=write_scans("scans", [trained] * 30))
    write_scans("other", [given] * 30, start=100)
    for use in (
        lambda: fedtemper.predict(run, "other/1/100.tif", model=make_linear_model),
        lambda: fedtemper.evaluate(run, data="other", model=make_linear_model),
        lambda: fedtemper.train(**TINY, data="other", init=run),
    ):
        with pytest.raises(UsageError, match="not on the intensity scale"):
            use()
    assert len(fedtemper.predict(run, "other", model=make_linear_model, window=(0, 255 * given))) == 30


def test_model_takes_another_declared_depth_on_its_own_scale():
    for n in range(30):
        save_dicom(f"scans/{n % 3}/{n}.dcm", make_dicom(make_random_image(n).astype(np.uint16) * 16, 12))
    run = fedtemper.train(**TINY, data="scans")
    save_dicom("deeper.dcm", make_dicom(make_random_image(0).astype(np.uint16) * 64, 14))
    same, deeper = fedtemper.predict(run, ["scans/0/0.dcm", "deeper.dcm"], model=make_linear_model)
    assert deeper["probabilities"] == pytest.approx(same["probabilities"], abs=1e-3)


def test_evaluate_needs_window_for_high_bit_depth_images_and_8_bit_model(digits_run):
    with pytest.raises(UsageError, match="deeper than the 8-bit"):
        fedtemper.evaluate(digits_run, data=write_scans("scans", [16] * 9))
