"""Converts arrays of images to the model's format, in chunks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fedtemper.config.image_format import ImageFormat, Window
from fedtemper.config.settings import DataSettings
from fedtemper.data.deduplication import compute_image_hashes
from fedtemper.data.intensity import ROUNDING, compute_finite_range
from fedtemper.data.pixels import ImageMetadata, ImageStore, choose_format, convert_images, is_high_bit_depth
from fedtemper.data.signatures import compute_harmonics, compute_signatures
from fedtemper.errors import UsageError
from fedtemper.hardware import count_available_cores, open_thread_pool
from fedtemper.limits import require_memory

Convert = Callable[[np.ndarray], np.ndarray]
_VALUES_PER_CHUNK = 2**18
_SIGNATURES_PER_BLOCK = 16_384
_MAX_USUAL_CHANNELS = 15  # multispectral images have up to 13


def load_stacks(
    stacks: list[np.ndarray], settings: DataSettings, model_format: ImageFormat | None, *, in_place: bool
) -> ImageStore:
    """Return the N,H,W,C `stacks` as an image store. With `in_place`, their memory may be reused."""
    _validate_not_volumes(stacks, settings)
    value_types = {_get_value_type(stack) for stack in stacks}
    # The scale is settled over all images of a kind at once: a dark one alone could pass for [0, 1].
    window = settings.window or (model_format.window if model_format else None)
    converters = {
        value_type: _choose_converter(
            [stack for stack in stacks if _get_value_type(stack) == value_type], window
        )
        for value_type in value_types
    }

    def convert(images: np.ndarray) -> np.ndarray:
        return converters[_get_value_type(images)](images)

    target = choose_format(list(_iter_metadata(stacks, convert)), settings, model_format)
    dtype = np.uint8 if all(convert(stack[:1]).dtype == np.uint8 for stack in stacks) else np.float16
    store = _allocate_store(stacks, target, dtype, in_place)
    chunks = list(_iter_chunks(stacks, store[0].size))

    def store_chunk(start: int, chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images = np.ascontiguousarray(convert(chunk))
        identities = compute_image_hashes(images), compute_harmonics(images)
        store[start : start + len(images)] = convert_images(images, target, dtype)
        return identities

    starts = np.cumsum([0, *map(len, chunks)])
    # hashlib holds the GIL for small images, so a second thread can only overlap the harmonics with it.
    with open_thread_pool(
        count_available_cores() if store[0].nbytes > 2048 else min(2, count_available_cores())
    ) as pool:
        hashes, harmonics = zip(*pool.map(store_chunk, starts, chunks), strict=True)
        blocks = np.array_split(np.concatenate(harmonics), 1 + len(store) // _SIGNATURES_PER_BLOCK)
        signatures = np.concatenate(list(pool.map(compute_signatures, blocks)))
    return ImageStore(store, target, np.concatenate(hashes), signatures)


def _get_value_type(stack: np.ndarray) -> str:
    if stack.dtype.kind not in "biuf":
        raise UsageError(f"Pixels should be numbers, not {stack.dtype}.")
    return "8-bit" if stack.dtype == np.uint8 else "float" if stack.dtype.kind == "f" else "integer"


def _iter_chunks(stacks: list[np.ndarray], output_size: int = 1) -> Iterator[np.ndarray]:
    """Yield slices of `stacks` that stay small when each image becomes `output_size` values."""
    for stack in stacks:
        step = max(1, _VALUES_PER_CHUNK // max(stack[0].size, output_size))
        yield from (stack[start : start + step] for start in range(0, len(stack), step))


def _validate_not_volumes(stacks: list[np.ndarray], settings: DataSettings) -> None:
    shape = max((stack.shape[1:] for stack in stacks), key=lambda shape: shape[2])
    is_cube = shape[0] == shape[1] == shape[2] > 4
    if (is_cube or shape[2] > _MAX_USUAL_CHANNELS) and settings.channels != shape[2]:
        raise UsageError(
            f"These arrays look like 3-D volumes of {'x'.join(map(str, shape))}, and only 2-D images are "
            f"classified. Pick a slice of each, or give --channels {shape[2]} if those are channels."
        )


def _iter_metadata(stacks: list[np.ndarray], convert: Convert) -> Iterator[ImageMetadata]:
    offset = 0
    for stack in stacks:
        if not is_high_bit_depth(convert(stack[:1])):
            yield ImageMetadata(*stack.shape[1:])  # type: ignore[arg-type]
        else:
            for index, result in enumerate(map(ImageMetadata.from_image, map(convert, stack)), offset + 1):
                intensity = result.intensity and replace(result.intensity, name=f"image {index}")
                yield replace(result, intensity=intensity)
        offset += len(stack)


def _allocate_store(stacks: list[np.ndarray], target: ImageFormat, dtype: type, in_place: bool) -> np.ndarray:
    shape = (sum(map(len, stacks)), target.height, target.width, target.channels)
    if in_place and len(stacks) == 1 and stacks[0].nbytes == np.prod(shape) * np.dtype(dtype).itemsize:
        for layout in (stacks[0], stacks[0].transpose(0, 3, 1, 2)):
            if layout.flags.c_contiguous and layout.flags.writeable:
                return layout.reshape(-1).view(dtype).reshape(shape)
    require_memory(math.prod(shape) * np.dtype(dtype).itemsize, f"{shape[0]:,} images of {target}")
    return np.empty(shape, dtype)


def _choose_converter(stacks: list[np.ndarray], window: Window | None) -> Convert:
    """Return a function that converts `stacks` to uint8 or float16 in [0, 1], or to float32 if they need a
    window.
    """
    if stacks[0].dtype == np.uint8:
        return lambda images: images
    lows, highs = zip(*map(compute_finite_range, stacks), strict=True)
    low, high, is_float = min(lows), max(highs), stacks[0].dtype.kind == "f"
    peaks = [peak for peak, stack in zip(highs, stacks, strict=True) if len(stack) > 1]
    if is_float and peaks and min(peaks) <= 1 + ROUNDING and max(peaks) > 8:
        raise UsageError("One split's pixels are in [0, 1] and another's are not. Scale them all alike.")
    if low >= -ROUNDING and high <= 1 + ROUNDING and not (window and window[1] <= 1):
        return _choose_compact_converter(stacks, 255)
    if window or (not is_float and (high > 255 or low < 0)):
        return _as_float32
    has_fractions = (
        is_float and high < 8 and any((chunk != chunk.round()).any() for chunk in _iter_chunks(stacks))
    )
    if low < -255 * ROUNDING or has_fractions:
        raise UsageError(
            f"Pixels run from {low:.3g} to {high:.3g}, which looks normalised by mean and std, and epsilon "
            "would then mean something else. Undo it (x * std + mean) and normalise inside the model. "
            "If these are physical units, give --window LOW,HIGH."
        )
    return _choose_compact_converter(stacks, 1) if high <= 255 * (1 + ROUNDING) else _as_float32


def _as_float32(images: np.ndarray) -> np.ndarray:
    return images.astype(np.float32)


def _choose_compact_converter(stacks: list[np.ndarray], factor: int) -> Convert:
    """Return a converter to uint8 if that is lossless, and otherwise to float16.

    `factor` scales to 0 to 255.
    """

    def to_levels(images: np.ndarray) -> np.ndarray:
        return (images.astype(np.float32) * factor).clip(0, 255)

    # 0.07 is float16's error on k / 255.
    if all(np.abs(chunk - chunk.round()).max() < 0.07 for chunk in map(to_levels, _iter_chunks(stacks))):
        return lambda images: to_levels(images).round().astype(np.uint8)
    return lambda images: (to_levels(images) / 255).astype(np.float16)
