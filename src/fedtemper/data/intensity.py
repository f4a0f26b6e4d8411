"""Puts high-bit-depth images on one intensity scale, and rejects those on another.

An image whose header declares its bit depth is stretched to the common depth. Any other is taken as stored,
and is judged by its maximum value, or peak.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Self

import numpy as np

from fedtemper.config.image_format import IntensityScale, Window
from fedtemper.errors import UsageError, format_list

ROUNDING = 1e-3
_FAR_DARKER = 10  # 12 bits are 16 times darker than 16 bits, and dark scans of one scale rarely 10 times
_GAP = 2
_OUTLIER = 12
_BULK = 0.95
_MIN_IMAGES_FOR_MEDIAN = 8
_REMEDY = "Save all on one scale, or give --window LOW,HIGH if they are on one."


@dataclass(frozen=True, slots=True)
class Intensity:
    """The values of one deep image, and what its header says of them."""

    low: float
    peak: float
    bulk: float  # all but a twentieth of the pixels are below it
    bits: int | None = None
    is_hounsfield: bool = False
    name: str = "an image"

    @classmethod
    def from_image(cls, image: np.ndarray) -> Self:
        low, peak = compute_finite_range(image)
        sample = image.ravel()[:: 1 + image.size // 4093]
        index = int(_BULK * (len(sample) - 1))
        return cls(low, peak, float(np.partition(sample, index)[index]))

    def to_depth(self, bits: int | None) -> Self:
        factor = compute_stretch_factor(self.bits, bits)
        return replace(self, low=self.low * factor, peak=self.peak * factor, bulk=self.bulk * factor)

    @property
    def is_scale_informative(self) -> bool:
        """Whether the peak indicates the scale. A blank image fits any, and Hounsfield units are absolute."""
        return self.peak > max(0, self.low) and not self.is_hounsfield


def compute_finite_range(values: np.ndarray) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(low + high):
        raise UsageError("Some pixels are NaN or infinite. Replace them, or leave those images out.")
    return low, high


def compute_stretch_factor(declared_bits: int | None, common_bits: int | None) -> float:
    """Return the factor that converts values from `declared_bits` to `common_bits`."""
    if not (declared_bits and common_bits):
        return 1
    return (2**common_bits - 1) / (2**declared_bits - 1)


def get_depth_maximum(peak: float) -> int:
    """Return the maximum value of the smallest bit depth, from 8, that holds `peak`."""
    return 2 ** max(8, math.ceil(peak).bit_length()) - 1


def choose_scale(
    images: Sequence[Intensity], window: Window | None, known: IntensityScale | None = None
) -> tuple[Window, IntensityScale]:
    """Return `window` or one that fits `images`, and their scale.

    With `known`, the images must fit that scale.
    """
    bits = known.bits if known else _choose_common_depth(images)
    stretched = [image.to_depth(bits) for image in images]
    if known:
        _validate_against_scale(stretched, known)
    elif not window:
        _validate_single_scale(stretched)
    whole = _choose_window(min(image.low for image in stretched), max(image.peak for image in stretched))
    peaks = [image.peak for image in stretched if image.is_scale_informative] or [0]
    scale = IntensityScale(
        bits=bits,
        is_declared=all(image.bits for image in images),
        is_hounsfield=any(image.is_hounsfield for image in images),
        darkest=_round_to_half_octave(min(peaks)),
        usual=_round_to_half_octave(median(peaks)),
        top=max(whole[1], known.top) if known else whole[1],
    )
    return window or whole, scale


def merge_scales(
    sites: dict[str, tuple[Window, IntensityScale]], window: Window | None
) -> tuple[Window, IntensityScale]:
    """Return a window that clips no site's images, and a common scale."""
    tops, typical = [], []
    for name, (site_window, scale) in sites.items():
        bits = scale.bits if scale.is_declared else None
        tops.append(Intensity(site_window[0], scale.top, scale.darkest, bits, scale.is_hounsfield, name))
        typical.append(replace(tops[-1], peak=scale.usual))
    bits = _choose_common_depth(tops)
    tops, typical = ([site.to_depth(bits) for site in item] for item in (tops, typical))
    if not window:
        _validate_single_scale(typical)
    top = max(site.peak for site in tops)
    merged = IntensityScale(
        bits=bits,
        is_declared=all(site.bits for site in tops),
        is_hounsfield=all(site.is_hounsfield for site in tops),
        darkest=min(site.bulk for site in tops),
        usual=min(site.peak for site in typical),
        top=top,
    )
    return window or (min(site.low for site in tops), top), merged


def _choose_common_depth(images: Sequence[Intensity]) -> int | None:
    declared = {image.bits for image in images if image.bits}
    others = [image.peak for image in images if not image.bits]
    if not others:
        return max(declared)
    needed = round(max(0, *others)).bit_length()
    if declared and needed <= 16:
        return max(needed, min(declared))
    # Values that fill 16 bits say what their depth is. Lower ones may just be dark.
    return 16 if needed == 16 else None


def _choose_window(low: float, high: float) -> Window:
    """Return the range of the bit depth that holds `low` to `high`, so that other sites' images fit too."""
    if low < -ROUNDING:
        return -_round_to_half_octave(-low, math.ceil), _round_to_half_octave(high, math.ceil)
    if high < 128:
        return 0, _round_to_half_octave(high, math.ceil) if high > 1 + ROUNDING else 1
    return 0, 2 ** round(high).bit_length() - 1


def _round_to_half_octave(value: float, rounding: Callable[[float], int] = round) -> float:
    """Return `value` rounded to half an octave, since windows and scales are sent out and exported."""
    if value <= 0:
        return 0
    step = math.ldexp(1, math.frexp(value)[1] - 2)  # half of the power of two below `value`
    return rounding(value / step) * step


def _validate_single_scale(images: Sequence[Intensity]) -> None:
    """Raise `UsageError` if `images` mix Hounsfield and stored values, or have two distinct peak ranges."""
    hounsfield = next((image for image in images if image.is_hounsfield), None)
    if hounsfield and (others := [image.name for image in images if _is_not_hounsfield(image)]):
        raise UsageError(
            f"{hounsfield.name} is in Hounsfield units, but not {format_list(others, max_count=3)}. {_REMEDY}"
        )
    ordered = sorted((image for image in images if image.is_scale_informative), key=lambda image: image.peak)
    peaks = [image.peak for image in ordered]
    for cut in range(1, len(peaks)):
        dark, bright = ordered[cut // 2], ordered[(cut + len(peaks)) // 2]
        is_outlier = peaks[cut] > _OUTLIER * peaks[(len(peaks) - 1) // 2]
        has_gap = peaks[cut] >= _GAP * peaks[cut - 1]
        are_two_depths = cut > 1 and _is_near_depth_maximum(dark.peak) and _is_near_depth_maximum(bright.peak)
        is_far = bright.peak >= (3.5 if are_two_depths else _FAR_DARKER) * dark.peak
        if is_outlier or (has_gap and is_far):
            raise UsageError(
                f"The images are on different intensity scales: {bright.name} reaches {bright.peak:g}, but "
                f"{dark.name} only {dark.peak:g}, and one window would blacken {cut:,} of {len(peaks):,}. "
                f"{_REMEDY}"
            )


def _is_near_depth_maximum(peak: float) -> bool:
    return 0.97 <= peak / get_depth_maximum(peak) <= 1


def _is_not_hounsfield(image: Intensity) -> bool:
    return image.is_scale_informative and image.low >= 0


def _validate_against_scale(images: Sequence[Intensity], known: IntensityScale) -> None:
    problems = [
        f"{image.name}: {reason}" for image in images if (reason := _describe_scale_mismatch(image, known))
    ]
    peaks = [image.peak for image in images if image.is_scale_informative]
    if not problems and len(peaks) >= _MIN_IMAGES_FOR_MEDIAN and _FAR_DARKER * median(peaks) < known.usual:
        problems = [f"Most end near {median(peaks):g}, and the training images near {known.usual:g}."]
    if problems:
        raise UsageError(
            "These images are not on the intensity scale that the model knows. Give their range as "
            "--window LOW,HIGH:\n  " + format_list(problems, separator="\n  ")
        )


def _describe_scale_mismatch(image: Intensity, known: IntensityScale) -> str | None:
    if image.bulk > known.top:
        return f"Its values reach {image.peak:g}, and the training images' ended at {known.top:g}."
    if known.is_hounsfield:
        return "It is not in Hounsfield units." if _is_not_hounsfield(image) else None
    if image.is_hounsfield and known.bits:
        return "It is in Hounsfield units, and the training images were not."
    is_far_darker = _FAR_DARKER * image.peak < known.usual and _GAP * image.peak < known.darkest
    if image.is_scale_informative and is_far_darker:
        return f"Its values end at {image.peak:g}, and the training images' near {known.usual:g}."
    return None
