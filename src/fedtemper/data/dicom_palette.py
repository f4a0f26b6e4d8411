"""PALETTE COLOR images, as defined in DICOM PS3.3 C.7.6.3.1.5 and C.7.9.2."""

from typing import Any

import numpy as np

from fedtemper.errors import UsageError

_CHANNELS = ("Red", "Green", "Blue")


def apply_palette(indices: np.ndarray, header: Any) -> np.ndarray:
    """Return the H,W,3 uint8 colors of the stored `indices`, by the lookup tables in the pydicom `header`."""
    entry_count, first_index, _ = header.RedPaletteColorLookupTableDescriptor
    entry_count = entry_count % 2**16 or 2**16  # unsigned, even if the element's VR is SS
    # The first mapped value is signed if the pixels are, whichever VR it was read with.
    first_index = int(np.array(first_index).astype(np.int16 if header.PixelRepresentation else np.uint16))
    table = np.stack([_read_table(header, channel, entry_count) for channel in _CHANNELS], axis=1)
    if table.max() > 255:  # otherwise the entries have 8 bits, whatever the size of their words
        table >>= 8
    return table.astype(np.uint8)[(indices.astype(np.int32) - first_index).clip(0, entry_count - 1)]


def _read_table(header: Any, channel: str, entry_count: int) -> np.ndarray:
    """Return the `entry_count` entries of one channel, as uint16."""
    keyword = f"{channel}PaletteColorLookupTableData"
    is_segmented = keyword not in header
    if is_segmented and f"Segmented{keyword}" not in header:
        raise UsageError(f"It is a PALETTE COLOR image without {keyword}.")
    content = header[f"Segmented{keyword}" if is_segmented else keyword].value
    if isinstance(content, bytes):  # VR OW: 16-bit words in the byte order of the transfer syntax
        word_type = "<u2" if header.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        content = np.frombuffer(content + bytes(len(content) % 2), word_type)
    table_words = np.array(content, "<u2", ndmin=1)
    has_8_bit_entries = header.RedPaletteColorLookupTableDescriptor[2] == 8
    if is_segmented:
        entries = _expand_segments(table_words.view(np.uint8) if has_8_bit_entries else table_words)
    else:
        entries = table_words.view(np.uint8) if len(table_words) < entry_count else table_words
    if len(entries) < entry_count:
        raise UsageError(f"Its {keyword} has {len(entries)} entries, and its descriptor {entry_count}.")
    return entries[:entry_count].astype(np.uint16)


def _expand_segments(segments: np.ndarray) -> np.ndarray:
    """Return the entries that a segmented table encodes. `segments` is uint8 or little-endian uint16."""
    # The public `apply_color_lut` wraps indices at 256 for 8-bit entries, and ignores their byte order.
    from pydicom.pixels.processing import _expand_segmented_lut

    return np.array(_expand_segmented_lut(tuple(segments.tolist()), f"<{segments.dtype.char}"))
