"""One image file, or its bytes, as an H,W,C array at its full bit depth."""

import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fedtemper.data.decoded_image import DecodedImage, check_size
from fedtemper.data.dicom import is_dicom, read_dicom
from fedtemper.data.intensity import get_depth_maximum
from fedtemper.data.pixels import ImageMetadata
from fedtemper.errors import UsageError

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000")
# The last four cannot be read, but are listed so that such an image is not passed over.
IMAGE_SUFFIXES = frozenset(
    ".png .jpg .jpeg .jpe .jfif .tif .tiff .bmp .webp .gif .pgm .ppm .pbm .jp2 .dcm .dicom .ima "  # noqa: SIM905
    ".heic .heif .avif .jxl".split()
)
_HIGH_BIT_DEPTH_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_GRAY_MODES = ("1", "L", "LA", *_HIGH_BIT_DEPTH_MODES)
_TAG = ExifTags.Base
_WHITE_INK = 0.8
_VALUES_PER_BLOCK = 2**22


@dataclass(frozen=True, slots=True)
class ImageFile:
    name: str
    content: bytes | None = None  # for an image inside a table; otherwise `name` is its path

    def open(self) -> BinaryIO:
        return Path(self.name).open("rb") if self.content is None else io.BytesIO(self.content)


def has_image_header(source: ImageFile) -> bool:
    """Return whether `source` starts like DICOM or like any format that Pillow recognizes."""
    with source.open() as file:
        try:
            return is_dicom(file) or bool(Image.open(file))
        except Image.UnidentifiedImageError:
            return False
        except Exception:  # recognised, but damaged or too large
            return True


def read_metadata(source: ImageFile, corrected: bool = True) -> ImageMetadata:
    """Return the size and channels of `source` from its header.

    A high-bit-depth image is decoded for its range.
    """
    with source.open() as file:
        if is_dicom(file):
            return _build_metadata(read_dicom(file), source.name, corrected)
        image = _open(file)
        if image.mode in _HIGH_BIT_DEPTH_MODES or _is_possibly_16_bit_color(image):
            return _build_metadata(_read_pillow_image(image, file), source.name, corrected)
        width, height = image.size
        # Pillow reports a TIFF's size as already turned.
        if image.format != "TIFF" and "exif" in image.info and _get_orientation(image) > 4:
            width, height = height, width
        return ImageMetadata(height, width, 1 if image.mode in _GRAY_MODES else 3)


def _build_metadata(scan: DecodedImage, name: str, corrected: bool) -> ImageMetadata:
    pixels = scan.get_pixels(corrected=corrected)
    if scan.inverted_about and corrected:  # the stored values tell the scale, and half of it is in use
        pixels = scan.inverted_about - pixels
        if scan.padding is not None:
            pixels[scan.padding] = 0
        corner = np.maximum(pixels[0, 0], (scan.inverted_about + 1) / 2)
        pixels[0, 0] = corner
    result = ImageMetadata.from_image(pixels)
    intensity = result.intensity and replace(
        result.intensity, bits=scan.bits, is_hounsfield=scan.is_hounsfield, name=name
    )
    return replace(result, intensity=intensity)


def read_image(source: ImageFile) -> DecodedImage:
    with source.open() as file:
        return read_dicom(file) if is_dicom(file) else _read_pillow_image(_open(file), file)


def decode_pixels(source: ImageFile) -> np.ndarray:
    return read_image(source).pixels


def _open(file: BinaryIO) -> Image.Image:
    try:
        image = Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise UsageError("It is damaged, or not in a format that is read. Save it as PNG.") from None
    check_size(*image.size, frames=_count_frames(image))
    return image


def _count_frames(image: Image.Image) -> int:
    """Return the frame count of `image`, without camera previews, thumbnails and pyramid levels."""
    count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if image.format == "TIFF" and count > 1:
        width = image.width
        image.seek(1)
        is_reduced = image.width < width
        image.seek(0)
        return 1 if is_reduced else count
    return count


def _get_orientation(image: Image.Image) -> int:
    return image.getexif().get(_TAG.Orientation, 1)


def _read_pillow_image(image: Image.Image, file: BinaryIO) -> DecodedImage:
    """Decode `image` at its full bit depth, and invert a WhiteIsZero TIFF."""
    if _is_possibly_16_bit_color(image) and (scan := _read_16_bit_color(image, file)):
        return scan
    tags = dict(getattr(image, "tag_v2", {})) if image.mode in _HIGH_BIT_DEPTH_MODES else {}
    scan = from_pillow(image)
    if not tags:
        return scan
    bits = min(tags.get(_TAG.BitsPerSample, (16,)))
    scan = replace(scan, bits=bits if bits < 16 else None)
    if tags.get(_TAG.PhotometricInterpretation) != 0:
        return scan
    # WhiteIsZero, which Pillow undoes only up to 8 bits.
    peak = float(scan.pixels.max())
    if image.mode == "F":
        return DecodedImage(max(1, peak) - scan.pixels, scan.pixels)
    if scan.bits:
        return DecodedImage(2**scan.bits - 1 - scan.pixels, scan.pixels, scan.bits)
    return DecodedImage(
        get_depth_maximum(peak) - scan.pixels, scan.pixels, inverted_about=get_depth_maximum(peak)
    )


def from_pillow(image: Image.Image) -> DecodedImage:
    if _get_orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode in _HIGH_BIT_DEPTH_MODES:
        return DecodedImage(np.asarray(image, np.float32)[..., None])
    mode = "L" if image.mode in _GRAY_MODES else "RGB"
    if not image.has_transparency_data:
        return DecodedImage(np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode))))
    layers = np.asarray(image if image.mode == f"{mode}A" else image.convert(f"{mode}A"))
    colors = layers[..., :-1]
    if layers[..., -1].min() == 255:
        return DecodedImage(colors)
    is_only_ink = (colors == colors[0, 0]).all()  # then the colours alone are no picture
    return DecodedImage(_composite_alpha(layers, 255), None if is_only_ink else colors)


def _composite_alpha(layers: np.ndarray, max_value: int) -> np.ndarray:
    """Return H,W,C+1 `layers` composited on white, or on black if everything visible is white.

    The result is uint8 if `max_value` is 255, and float32 otherwise. It is computed in blocks of rows, so
    that the float32 intermediates of a large image stay small.
    """
    block_count = min(len(layers), 1 + layers.size // _VALUES_PER_BLOCK)
    blocks = np.array_split(layers, block_count)
    visible_minima = [block[..., :-1][block[..., -1] > 0].min() for block in blocks if block[..., -1].any()]
    background = 0 if visible_minima and min(visible_minima) > _WHITE_INK * max_value else max_value
    result = np.empty_like(layers[..., :-1], np.uint8 if max_value == 255 else np.float32, order="C")
    for block, output in zip(blocks, np.array_split(result, block_count), strict=True):
        opacity = block[..., -1:] / np.float32(max_value)
        blended = block[..., :-1].astype(np.float32) * opacity + background * (1 - opacity)
        output[:] = blended.round() if max_value == 255 else blended
    return result


def _is_possibly_16_bit_color(image: Any) -> bool:
    """Return whether `image` may be color with over 8 bits, which Pillow would truncate."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return max(image.tag_v2.get(_TAG.BitsPerSample, (8,))) > 8
    if image.format == "PPM":
        return image.tile[0].codec_name == "ppm" and image.tile[0].args[-1] > 255
    return image.format == "JPEG2000" or (image.format == "PNG" and ";16" in image.tile[0].args)


def _read_16_bit_color(image: Any, file: BinaryIO) -> DecodedImage | None:
    """Decode a color `image` with imagecodecs. Return None if it has only 8 bits."""
    import imagecodecs

    file.seek(0)
    content = file.read()
    if image.format == "PPM":  # stretched to 16 bits, as Pillow does with grey ones
        tile, shape = image.tile[0], (image.height, image.width, 3)
        stored = np.frombuffer(content, ">u2", np.prod(shape), tile.offset).reshape(shape)
        layers = stored * (65535 / tile.args[-1])
    else:
        codec = {"PNG": "png", "TIFF": "tiff", "JPEG2000": "jpeg2k"}[image.format]
        layers = getattr(imagecodecs, f"{codec}_decode")(content)
    if layers.dtype == np.uint8:
        return None
    if image.format == "TIFF" and image.tag_v2.get(_TAG.PlanarConfiguration) == 2:
        layers = layers.transpose(1, 2, 0)
    layers = _apply_orientation(layers, _get_orientation(image))
    pixels = _composite_alpha(layers, 65535) if image.mode == "RGBA" else layers[..., :3].astype(np.float32)
    upper_bits = from_pillow(image)
    return DecodedImage(pixels, upper_bits.get_pixels(corrected=False))


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    flipped = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
    return np.flip(pixels, flipped.get(orientation, ()))
