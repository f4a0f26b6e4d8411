"""A DICOM file as an image, by the pixel rules of PS3.3."""

from typing import Any, BinaryIO

import numpy as np

from fedtemper.data.decoded_image import DecodedImage, NotAnImageError, check_size
from fedtemper.data.dicom_palette import apply_palette
from fedtemper.data.intensity import get_depth_maximum
from fedtemper.errors import UsageError

_AIR, _LOWEST_TISSUE, _PADDING_THRESHOLD = -1000, -1024, -1500  # Hounsfield units
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00")


def is_dicom(file: BinaryIO) -> bool:
    """Return whether `file` has the DICOM preamble, or starts with a short element of group 2 or 8."""
    head = file.read(132)
    file.seek(0)
    if head[128:] == b"DICM":
        return True
    if len(head) < 132 or head[:2] not in _FIRST_GROUPS or head[3]:
        return False
    return head[4:6] in (b"UL", b"OB", b"CS", b"UI", b"DA", b"TM") or head[5:8] == bytes(3)


def read_dicom(file: BinaryIO) -> DecodedImage:
    """Decode a DICOM `file`, applying its palette, rescale, MONOCHROME1 inversion and padding."""
    header = _read_header(file)
    check_size(header.Columns, header.Rows, int(header.get("NumberOfFrames") or 1))
    stored = header.pixel_array
    identifiers: dict[str, Any] = {
        "patient": str(header.get("PatientID") or header.get("PatientName") or ""),
        "study": str(header.get("StudyInstanceUID") or ""),
    }
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return DecodedImage(apply_palette(stored, header), **identifiers)

    padding = _find_padding(stored, header)
    bits = _get_declared_depth(header)
    upright = within_declared = stored
    white = None
    if header.PhotometricInterpretation == "MONOCHROME1":  # white is the lowest value
        within_declared = (-1 if header.PixelRepresentation else 2**header.BitsStored - 1) - stored
        upright = within_declared
        tissue = stored if padding is None else stored[~padding]
        if not bits and tissue.min() >= 0 and stored.dtype != np.uint8:
            white = get_depth_maximum(max(tissue.max(), _get_first_number(header.get("WindowCenter")) or 0))
            upright = white - stored.astype(np.int64)

    transform = _get_modality_transform(header)
    pixels = _apply_rescale(upright, transform)
    is_rescaled = bool(transform.get("ModalityLUTSequence")) or _get_slope_and_intercept(transform) != (1, 0)
    intercept = _get_first_number(transform.get("RescaleIntercept"))
    is_ct = header.get("Modality") == "CT" and transform.get("RescaleType") in (None, "", "HU", "US")
    is_hounsfield = intercept is not None and (is_ct or intercept in (_AIR, _LOWEST_TISSUE))
    if is_hounsfield and is_ct and pixels.min() < _PADDING_THRESHOLD < pixels.max():
        below_air = pixels[..., 0] < _LOWEST_TISSUE  # padding that is undeclared, or smeared by compression
        padding = below_air if padding is None else padding | below_air
    if padding is not None and pixels.dtype != np.uint8:
        pixels[padding] = min(pixels[~padding].min(), _AIR if is_hounsfield else 0)
    is_corrected = padding is not None or upright is not within_declared or transform is not header
    return DecodedImage(
        pixels,
        _apply_rescale(within_declared, header) if is_corrected else None,
        None if is_rescaled or is_hounsfield else bits,
        is_hounsfield,
        None if is_rescaled else white,
        padding,
        **identifiers,
    )


def _read_header(file: BinaryIO) -> Any:
    """Parse a DICOM `file`. Raise `NotAnImageError` if it is a report, segmentation or dose map."""
    try:
        import pydicom

        from fedtemper.data import dicom_codecs
    except ImportError:
        raise UsageError('DICOM needs an extra: pip install ".[dicom]" in the fedtemper directory.') from None
    dicom_codecs.register()
    header = pydicom.dcmread(file, force=True)
    if not any(name in header for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        sop_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
        if not sop_class or "Image Storage" in sop_class.name:
            raise UsageError("It is a DICOM image without its pixels, so it was probably cut short.")
        raise NotAnImageError(f"It is a DICOM file with no image ({sop_class.name}).")
    if header.get("Modality") in ("SEG", "RTDOSE"):
        raise NotAnImageError("It is a segmentation or a dose map, and no scan.")
    if "TransferSyntaxUID" not in header.file_meta:
        is_implicit = header.original_encoding[0]
        syntax = pydicom.uid.ImplicitVRLittleEndian if is_implicit else pydicom.uid.ExplicitVRLittleEndian
        header.file_meta.TransferSyntaxUID = syntax
    return header


def _get_first_number(value: Any) -> float | None:
    """Return the first number in a DICOM element `value`, which may be absent, empty or multi-valued."""
    numbers = np.ravel([] if value in (None, "") else value)
    return float(numbers[0]) if len(numbers) else None


def _get_declared_depth(header: Any) -> int | None:
    """Return BitsStored if it is below 16 and unsigned. Scanners declare 16 whatever range they fill."""
    bits = header.get("BitsStored")
    return bits if bits and bits < 16 and not header.PixelRepresentation else None


def _find_padding(stored: np.ndarray, header: Any) -> np.ndarray | None:
    """Return a mask of the pixels that have the PixelPaddingValue, or None."""
    ends = [header.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if not isinstance(ends[0], int) or stored.ndim != 2:
        return None
    # Cast, since a signed value is often written as an unsigned one.
    limits = np.array([end for end in ends if isinstance(end, int)]).astype(stored.dtype)
    padding = (stored >= limits.min()) & (stored <= limits.max())
    return padding if padding.any() and not padding.all() else None


def _get_modality_transform(header: Any) -> Any:
    """Return the dataset with the rescale tags, which an enhanced image keeps in a functional group."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group in header.get(groups) or []:
            for transform in group.get("PixelValueTransformationSequence") or []:
                return transform
    return header


def _get_slope_and_intercept(transform: Any) -> tuple[float, float]:
    return _get_first_number(transform.get("RescaleSlope")) or 1, _get_first_number(
        transform.get("RescaleIntercept")
    ) or 0


def _apply_rescale(values: np.ndarray, transform: Any) -> np.ndarray:
    """Return `values` rescaled, as H,W,C. The result is float32 unless it is unchanged uint8."""
    slope, intercept = _get_slope_and_intercept(transform)
    if transform.get("ModalityLUTSequence"):
        from pydicom.pixels import apply_modality_lut

        values = apply_modality_lut(values, transform).astype(np.float32)
    elif slope != 1 or intercept != round(intercept):
        values = (values.astype(np.float64) * slope + intercept).astype(np.float32)
    elif intercept or values.dtype != np.uint8:
        values = np.add(values, intercept, dtype=np.float32)  # exact, and several times faster
    return np.atleast_3d(values)
