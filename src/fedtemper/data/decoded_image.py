"""One decoded image, with what its header says."""

from dataclasses import dataclass

import numpy as np

from fedtemper.errors import UsageError

MAX_PIXELS = 80_000_000


class NotAnImageError(UsageError):
    """A valid file that holds no image, such as a DICOM report."""


@dataclass(frozen=True, slots=True)
class DecodedImage:
    pixels: np.ndarray  # H,W,C; uint8, or float32 if deeper
    # The values as stored, if padding, transparency or inversion was corrected. They identify the image.
    uncorrected: np.ndarray | None = None
    bits: int | None = None  # the depth, where the header says more than the size of the container
    is_hounsfield: bool = False
    # For an image that was inverted about this value only for want of a declared depth. The set decides.
    inverted_about: float | None = None
    padding: np.ndarray | None = None
    patient: str | None = None  # None where the file has no place for one
    study: str = ""

    def get_pixels(self, *, corrected: bool) -> np.ndarray:
        return self.pixels if corrected or self.uncorrected is None else self.uncorrected


def check_size(width: int, height: int, frames: int) -> None:
    if width * height > MAX_PIXELS:
        raise UsageError(
            f"It has {width}x{height} pixels, over the limit of {MAX_PIXELS:,}. Cut it into tiles."
        )
    if frames > 1:
        raise UsageError(f"It holds {frames} frames. Save the one to classify as an image of its own.")
