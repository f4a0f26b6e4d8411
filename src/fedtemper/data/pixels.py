"""Conversion of arrays and decoded files to a model's size, channels and intensity range."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F

from fedtemper.config.image_format import ImageFormat
from fedtemper.config.settings import DataSettings
from fedtemper.config.types import MIN_SIDE
from fedtemper.data.decoded_image import DecodedImage
from fedtemper.data.intensity import Intensity, choose_scale, compute_finite_range, compute_stretch_factor
from fedtemper.errors import UsageError

MAX_UNRESIZED_SIDE = 224
RESIZED_SIDE = 128
_MAX_UPSCALED_SIDE = 1024
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True, slots=True)
class ImageMetadata:
    """The properties of an image that determine the choice of a format."""

    height: int
    width: int
    channels: int
    intensity: Intensity | None = None  # None for display-ready pixels: 8-bit, or floats in [0, 1]

    @classmethod
    def from_image(cls, image: np.ndarray) -> Self:
        height, width, channels = image.shape
        return cls(height, width, channels, Intensity.from_image(image) if is_high_bit_depth(image) else None)


@dataclass(frozen=True)
class ImageStore:
    """Images in the model's format, with the hashes and signatures of their original pixels."""

    store: np.ndarray  # N,H,W,C; uint8, or float16 in [0, 1]
    format: ImageFormat
    hashes: np.ndarray
    signatures: np.ndarray  # alike for near-duplicates
    patients: list[str] | None = None  # from the files' headers
    studies: list[str] | None = None
    skipped: tuple[int, ...] = ()  # files that hold no image, by their place among those given


def is_high_bit_depth(image: np.ndarray) -> bool:
    return image.dtype not in (np.uint8, np.float16)


def choose_format(
    surveys: list[ImageMetadata], settings: DataSettings, model_format: ImageFormat | None = None
) -> ImageFormat:
    """Return the format for the images in `surveys`.

    They must fit the scale of `model_format`, if it is given.
    """
    sizes = np.array([(survey.height, survey.width) for survey in surveys])
    size = np.median(sizes, axis=0)
    if settings.max_side:
        size *= min(1, settings.max_side / size.max())
    elif (sizes != size).any() or size.max() > MAX_UNRESIZED_SIDE:
        size *= min(1, RESIZED_SIDE / size.max())
    height, width = settings.image_size or np.maximum(size.round(), MIN_SIDE).astype(int).tolist()
    if not model_format and max(height, width) > max(_MAX_UPSCALED_SIDE, 2 * sizes.max()):
        raise UsageError(
            f"--image-size {height}x{width} would enlarge images of at most {sizes.max()} pixels a side, "
            f"which takes memory and adds no detail. Use at most {max(_MAX_UPSCALED_SIDE, 2 * sizes.max())}."
        )
    channels = settings.channels or max(survey.channels for survey in surveys)
    window, scale = settings.window, None
    if model_format and not window:
        window, scale = model_format.window, model_format.scale
    if intensities := [survey.intensity for survey in surveys if survey.intensity]:
        window, scale = choose_scale(intensities, window, scale)
    chosen = ImageFormat(channels=channels, height=height, width=width, window=window, scale=scale)
    return chosen.model_copy(update={"decoder": model_format.decoder}) if model_format else chosen


def convert_images(
    images: np.ndarray, target: ImageFormat, dtype: type, bits: int | None = None
) -> np.ndarray:
    """Return N,H,W,C `images` in the `target` format, as uint8 or as float16 in [0, 1].

    `bits` is their bit depth.
    """
    if is_high_bit_depth(images):
        compute_finite_range(images)
        if not target.window:
            raise UsageError(
                "The image is deeper than 8 bits, but the model was trained on 8-bit images. Set --window "
                "LOW,HIGH to the pixel values that map to 0 and 1."
            )
        factor = compute_stretch_factor(bits, target.scale.bits if target.scale else None)
        low, high = (end / factor for end in target.window)
        images = np.subtract(images, low, dtype=np.float32)
        np.divide(images, high - low, out=images).clip(0, 1, out=images)
    size = (target.height, target.width)
    if images.shape[1:3] != size:
        tensor = torch.from_numpy(
            np.require(images, np.uint8 if images.dtype == np.uint8 else np.float32, ["C", "W"])
        )
        resized = F.interpolate(tensor.permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
        images = resized.permute(0, 2, 3, 1).numpy()
    if images.dtype == dtype and images.shape[3] == target.channels:
        return images
    unit = images.astype(np.float32) / (255 if images.dtype == np.uint8 else 1)
    if (unit.shape[3], target.channels) == (3, 1):
        unit = (unit @ LUMA)[..., None]
    elif unit.shape[3] not in (1, target.channels):
        raise UsageError(f"Images of {unit.shape[3]} channels cannot become {target.channels} (--channels).")
    unit = np.broadcast_to(unit, (len(unit), *size, target.channels)).clip(0, 1)
    return (unit * 255).round().astype(np.uint8) if dtype is np.uint8 else unit.astype(np.float16)


def get_stored_dtype(target: ImageFormat) -> type:
    return np.float16 if target.window else np.uint8


def convert_decoded_image(scan: DecodedImage, target: ImageFormat) -> np.ndarray:
    """Return the decoded `scan` in the `target` format, as H,W,C."""
    pixels = scan.get_pixels(corrected=target.applies_corrections)
    if scan.inverted_about and target.scale and target.applies_corrections:
        pixels = pixels + (target.scale.top - scan.inverted_about)
        if scan.padding is not None:
            pixels[scan.padding] = 0
    return convert_images(pixels[None], target, get_stored_dtype(target), scan.bits)[0]
