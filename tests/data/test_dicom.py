from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from helpers import list_rows, load_test_data, make_dicom, make_random_image, save_dicom
from pydicom import uid

import fedtemper
from fedtemper import UsageError

RAMP = np.linspace(0, 1, 256).reshape(16, 16)
CT = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024}


def make_ramp(bits, dtype=np.uint16):
    return (RAMP * (2**bits - 1)).astype(dtype)


def read_pixels(*scans, **settings):
    for n, scan in enumerate(scans):
        save_dicom(f"scans/a/IM{n}", scan)
    dataset = load_test_data("scans", **settings)
    return dataset.images.get_stored()[..., 0].float().numpy(), dataset.format.window


@pytest.mark.parametrize("look", ["MONOCHROME2", "MONOCHROME1"])
def test_dicom_is_rescaled_and_monochrome1_is_inverted(look):
    stored = 4095 - make_ramp(12) if look == "MONOCHROME1" else make_ramp(12)
    (pixels,), window = read_pixels(make_dicom(stored, 12, look, RescaleSlope=2, RescaleIntercept=-1000))
    assert window == (-1024, 8192)
    np.testing.assert_allclose(pixels, (8190 * RAMP + 24) / (8192 + 1024), atol=1e-3)


@pytest.mark.parametrize("depths", [(12, 12, 14, 15), (12, 16, 16), (8, 12), (10, 16)])
def test_declared_depths_are_put_on_one_scale(depths):
    images, _ = read_pixels(*(make_dicom(make_ramp(bits), bits) for bits in depths))
    np.testing.assert_allclose(images, [RAMP] * len(depths), atol=5e-3)


def test_16_stored_bits_do_not_set_scale():
    images, window = read_pixels(make_dicom(make_ramp(12), 12), make_dicom(make_ramp(12), 16))
    assert window == (0, 4095)
    np.testing.assert_allclose(images, [RAMP] * 2, atol=1e-3)


@pytest.mark.parametrize(("peak", "tags"), [(1, {}), (0.2, {"WindowCenter": 2048, "WindowWidth": 4096})])
def test_monochrome1_is_inverted_within_range_in_use(peak, tags):
    (pixels,), _ = read_pixels(
        make_dicom((make_ramp(12) * peak).astype(np.uint16), 16, "MONOCHROME1", **tags)
    )
    np.testing.assert_allclose(pixels, 1 - RAMP * peak, atol=1e-3)


@pytest.mark.parametrize("declared", [("SS", -2000), ("US", 63536), None])
def test_padding_is_excluded_from_window(declared):
    stored = make_ramp(11, np.int16)
    stored[-1, :2] = -2000
    scan = make_dicom(stored, 16, **CT)
    if declared:
        scan.add_new("PixelPaddingValue", *declared)
    (pixels,), window = read_pixels(scan)
    assert (window, pixels[-1, 0]) == ((-1024, 1024), 0)


def test_bright_padding_range_is_black():
    stored = make_ramp(10)
    stored[-1, :2] = 4000, 4095
    scan = make_dicom(stored)
    scan.add_new("PixelPaddingValue", "US", 4095)
    scan.add_new("PixelPaddingRangeLimit", "US", 4000)
    (pixels,), window = read_pixels(scan)
    assert (window, pixels[-1, :2].tolist()) == ((0, 1023), [0, 0])


def test_enhanced_ct_rescale_and_empty_slope_are_read():
    transform, group = pydicom.Dataset(), pydicom.Dataset()
    transform.RescaleSlope, transform.RescaleIntercept = 1, -1024
    group.PixelValueTransformationSequence = [transform]
    enhanced = make_dicom(make_ramp(12), Modality="CT", SharedFunctionalGroupsSequence=[group])
    assert read_pixels(enhanced)[1] == (-1024, 3072)
    assert read_pixels(make_dicom(make_ramp(12), RescaleSlope=None, RescaleIntercept=None))[1] == (0, 4095)


def test_hounsfield_units_do_not_mix_with_stored_values():
    with pytest.raises(UsageError, match=r"Hounsfield units, but not .*IM1"):
        read_pixels(make_dicom(make_ramp(12), **CT), make_dicom(make_ramp(12)))


@pytest.mark.parametrize(
    ("syntax", "encode", "error"),
    [
        (uid.JPEGLosslessSV1, lambda x: imagecodecs.jpeg8_encode(x, lossless=True, bitspersample=12), 0),
        (uid.JPEGLossless, lambda x: imagecodecs.ljpeg_encode(x, bitspersample=12), 0),
        (uid.JPEGExtended12Bit, lambda x: imagecodecs.jpeg8_encode(x, 98, bitspersample=12), 0.01),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode, 0),
        (
            uid.JPEG2000Lossless,
            lambda x: imagecodecs.jpeg2k_encode(x, codecformat="j2k", bitspersample=12),
            0,
        ),
    ],
)
def test_compressed_pixels_are_decoded(syntax, encode, error):
    scan = make_dicom(make_ramp(12))
    scan.file_meta.TransferSyntaxUID = syntax
    scan.PixelData = pydicom.encaps.encapsulate([bytes(encode(make_ramp(12)))])
    scan["PixelData"].VR, scan["PixelData"].is_undefined_length = "OB", True
    np.testing.assert_allclose(read_pixels(scan)[0][0], RAMP, atol=1e-3 + error)


@pytest.mark.parametrize("is_implicit", [True, False])
def test_dicom_without_preamble_is_read(is_implicit):
    scan = make_dicom(make_ramp(12))
    del scan.file_meta
    Path("scans/a").mkdir(parents=True)
    scan.save_as("scans/a/IM0", implicit_vr=is_implicit, little_endian=True)
    np.testing.assert_allclose(read_pixels()[0][0], RAMP, atol=1e-3)


def test_reports_are_skipped_and_truncated_image_is_rejected():
    report = make_dicom(make_ramp(12), SOPClassUID=uid.BasicTextSRStorage)
    del report.PixelData
    save_dicom("scans/SR0", report)
    assert len(read_pixels(make_dicom(make_ramp(12)), report)[0]) == 1
    assert any(note.startswith("Skipped 1 DICOM") for note in fedtemper.inspect("scans")["notes"])
    report.SOPClassUID = uid.CTImageStorage
    with pytest.raises(UsageError, match="without its pixels"):
        read_pixels(make_dicom(make_ramp(12)), report)


def save_slices(tags_of):
    for n in range(60):
        save_dicom(f"scans/{n // 6 % 2}/{n:02}.dcm", make_dicom(make_random_image(n), 8, **tags_of(n // 6)))


@pytest.mark.parametrize(
    "tags_of",
    [lambda n: {"PatientID": f"P{n}"}, lambda n: {"PatientID": "ANONYMOUS", "StudyInstanceUID": f"1.2.{n}"}],
)
def test_slices_of_patient_or_study_stay_in_one_split(tags_of):
    save_slices(tags_of)
    tested = [int(Path(row["file"]).stem) // 6 for row in list_rows("scans") if row["split"] == "test"]
    assert (len(tested), len(set(tested))) == (12, 2)


def test_anonymisers_constant_id_is_no_patient():
    save_slices(lambda _: {"PatientID": "ANONYMOUS"})
    rows = list_rows("scans")
    assert ({row["patient"] for row in rows}, sum(row["split"] == "test" for row in rows)) == ({""}, 12)


def test_blank_id_among_filled_ones_requires_flag():
    save_slices(lambda n: {"PatientID": f"P{n}" if n else ""})
    with pytest.raises(UsageError, match=r"6 of 60 images have no patient.*--blank-patients"):
        load_test_data("scans")


def test_monochrome1_without_declared_depth_is_inverted_alike_throughout_set():
    stored = [(RAMP * peak).astype(np.uint16) for peak in (3900, 4300)]
    images, window = read_pixels(*(make_dicom(values, 16, "MONOCHROME1") for values in stored))
    assert window == (0, 8191)
    np.testing.assert_allclose(images, 1 - np.array(stored) / 8191, atol=1e-3)


def test_anonymisers_words_are_no_patients_and_name_stands_in_for_missing_id():
    save_slices(lambda n: {"PatientID": ("ANON", "Anonymous")[n % 2]})
    assert sum(row["split"] == "test" for row in list_rows("scans")) == 12
    save_slices(lambda n: {"PatientID": "", "PatientName": f"Roe^{'abcdefghij'[n]}"})
    assert fedtemper.inspect("scans")["patients"] == 10
