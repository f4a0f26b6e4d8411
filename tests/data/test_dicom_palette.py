import io

import numpy as np
import pydicom
import pytest
from helpers import make_dicom
from pydicom.uid import ExplicitVRBigEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from fedtemper.data.dicom import read_dicom

SYNTAXES = [ExplicitVRLittleEndian, ImplicitVRLittleEndian, ExplicitVRBigEndian]
# From 8-bit levels to the descriptor's bit count and the table's 16-bit words.
ENCODINGS = {
    "16 bits": lambda levels: (16, levels.astype("<u2") * 256 + 77),
    "8 bits, packed": lambda levels: (8, np.append(levels, levels[: len(levels) % 2]).view("<u2")),
    "8 bits in the low byte": lambda levels: (8, levels.astype("<u2")),
    "8 bits in the high byte": lambda levels: (8, levels.astype("<u2") * 256),
    "16 bits declared, 8 used": lambda levels: (16, levels.astype("<u2")),
}


def decode_palette(indices, descriptor, tables, syntax, prefix=""):
    scan, byte_order = (
        make_dicom(indices.astype(np.uint16), 16, "PALETTE COLOR"),
        "><"[syntax.is_little_endian],
    )
    scan.PixelRepresentation = int(indices.min() < 0)
    scan.PixelData = indices.astype(f"{byte_order}i2").tobytes()
    for channel, words in zip(("Red", "Green", "Blue"), tables, strict=True):
        scan.add_new(
            f"{channel}PaletteColorLookupTableDescriptor", "SS" if indices.min() < 0 else "US", descriptor
        )
        scan.add_new(
            f"{prefix}{channel}PaletteColorLookupTableData", "OW", words.astype(f"{byte_order}u2").tobytes()
        )
    scan.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(file := io.BytesIO(), scan, enforce_file_format=True)
    file.seek(0)
    return read_dicom(file).pixels


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("entry_count", "first_index"), [(256, 0), (201, 20), (1000, -30), (2**16, 0)])
def test_palette_follows_its_descriptor(entry_count, first_index, encoding, syntax):
    colors = np.random.default_rng(0).integers(0, 256, (entry_count, 3), np.uint8)
    indices = np.arange(1200).reshape(30, 40) - (100 if first_index < 0 else 0)
    bit_counts, tables = zip(*(ENCODINGS[encoding](levels.copy()) for levels in colors.T), strict=True)
    actual = decode_palette(indices, [entry_count % 2**16, first_index, bit_counts[0]], tables, syntax)
    assert np.array_equal(actual, colors[(indices - first_index).clip(0, entry_count - 1)])


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize(("bit_count", "dtype", "maximum"), [(16, "<u2", 65535), (8, "u1", 255)])
def test_segmented_palette_is_expanded(bit_count, dtype, maximum, syntax):
    segments = np.array([0, 1, 0, 1, 255, maximum], dtype).view("<u2")  # one entry, then a linear ramp
    indices = np.arange(256).reshape(16, 16)
    actual = decode_palette(indices, [256, 0, bit_count], [segments] * 3, syntax, prefix="Segmented")
    assert np.array_equal(actual, np.dstack([indices] * 3))
