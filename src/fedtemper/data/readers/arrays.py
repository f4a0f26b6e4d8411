"""Images that are already numbers: named arrays, tensors and torch Datasets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from fedtemper.data.decode import from_pillow
from fedtemper.data.names import SPLIT_WORDS, parse_split_names, split_words
from fedtemper.data.readers.columns import has_role
from fedtemper.data.readers.labels import join_findings
from fedtemper.data.records import Records, as_text
from fedtemper.errors import UsageError, format_list

_IMAGE_KEYS = ("{}_images", "x_{}", "{}_x", "images_{}")
_LABEL_KEYS = ("{}_labels", "y_{}", "{}_y", "labels_{}")


def read_object(data: Any) -> Records:
    """Read (images, labels), a Dataset of such pairs, or a mapping from split names to either."""
    if not isinstance(data, Mapping):
        return _read_splits([("train", data)], None)
    if data and all(key in SPLIT_WORDS for key in data):
        splits = parse_split_names(data)
        return _read_splits([(splits[key], part) for key, part in data.items()], None)
    return read_named_arrays(data)


def find_array_keys(keys: list[str]) -> dict[str, tuple[str, str]]:
    """Return the keys of the images and of the labels among `keys`, by split word."""
    spelt = {key.lower(): key for key in keys}
    pairs = {}
    for word in ("", *SPLIT_WORDS):
        images, labels = (
            next((spelt[key] for form in forms if (key := form.format(word).strip("_")) in spelt), None)
            for forms in (_IMAGE_KEYS, _LABEL_KEYS)
        )
        if images and labels:
            pairs[word] = (images, labels)
        elif labels or (images and SPLIT_WORDS.get(word, "train") == "train"):
            raise UsageError(
                f"The {word or 'train'} split has only one of images and labels: {format_list(keys)}."
            )
    if "train" in pairs:
        pairs.pop("", None)
    if not pairs:
        raise UsageError(
            "Expected arrays named train_images and train_labels, x_train and y_train, or images and "
            f"labels. Found: {format_list(keys)}."
        )
    return pairs


def read_named_arrays(arrays: Mapping[str, Any]) -> Records:
    """Return the records in `arrays`, whose keys follow a convention such as `train_images` or `x_train`."""
    pairs = find_array_keys(list(arrays))
    splits = parse_split_names(pairs)
    parts = [
        (splits.get(word, "train"), (arrays[images], arrays[labels]))
        for word, (images, labels) in pairs.items()
    ]
    classes = next((arrays[key] for key in arrays if key.lower() == "classes"), None)
    records = _read_splits(parts, classes)
    unused = sorted(arrays.keys() - {key for pair in pairs.values() for key in pair} - {"classes"})
    patient_keys = [_find_patient_key(unused, word) for word in pairs]
    if all(patient_keys):
        patients = [
            as_text(item) for key in patient_keys for item in _as_array(arrays[str(key)]).ravel().tolist()
        ]
        if len(patients) != len(records.labels):
            raise UsageError(f"{format_list(patient_keys)} should have one ID for each image.")
        records = replace(records, patients=patients)
        unused = [key for key in unused if key not in patient_keys]
    return replace(records, notes=[f"Arrays not used: {format_list(unused)}."]) if unused else records


def _find_patient_key(keys: list[str], split_word: str) -> str | None:
    """Return the key of the patient IDs for `split_word`, such as `patient_id` or `train_subjects`."""
    split_keys = [key for key in keys if not split_word or split_word in split_words(key)]
    headings = [" ".join(word for word in split_words(key) if word != split_word) for key in split_keys]
    return next(
        (key for key, heading in zip(split_keys, headings, strict=True) if has_role(heading, "patient")), None
    )


def _read_splits(parts: Sequence[tuple[str, Any]], classes: Any) -> Records:
    """Return the records of the (split name, data) pairs `parts`, with `classes` as the
    declared class names.
    """
    stacks, labels, splits = [], [], []
    for split, part in parts:
        images, targets = _unzip(part)
        if len(images) != len(targets):
            raise UsageError(f"The {split} split has {len(images)} images but {len(targets)} labels.")
        classes = getattr(part, "classes", None) if classes is None else classes
        if len(images):
            stacks += as_stacks(images)
            labels += _to_label_names(targets)
            splits += [split] * len(images)
    if not labels:
        raise UsageError("The data holds no images.")
    records = Records(labels, splits, arrays=stacks)
    return records if classes is None else with_declared_classes(records, classes)


def with_declared_classes(records: Records, declared: Sequence[Any]) -> Records:
    """Return `records` with labels mapped to the `declared` class names, by index or by name."""
    classes = [as_text(name) for name in declared]
    uses = Counter(classes)  # ImageNet has two classes called crane
    classes = [f"{name} ({index})" if uses[name] > 1 else name for index, name in enumerate(classes)]
    by_index = {str(index): name for index, name in enumerate(classes)}
    present = set(records.labels)
    if any("|" in label for label in present):
        named = {label: join_findings(by_index.get(n, n) for n in label.split("|") if n) for label in present}
        return replace(records, labels=[named[label] for label in records.labels], classes=classes)
    if present <= by_index.keys():
        if present <= set(classes) and any(by_index[label] != label for label in present):
            raise UsageError(
                f"The labels {format_list(sorted(present))} could be names or positions among the classes "
                f"{format_list(classes)}. Leave the list of classes out, or name them with words."
            )
        return replace(records, labels=[by_index[label] for label in records.labels], classes=classes)
    if present <= set(classes):
        return replace(records, classes=classes)
    if present == {str(index + 1) for index in range(len(classes))}:
        return replace(records, labels=[classes[int(n) - 1] for n in records.labels], classes=classes)
    raise UsageError(
        f"The labels {format_list(sorted(present - by_index.keys()))} are not among the {len(classes)} "
        "declared classes. Fix or leave out those images."
    )


def _unzip(part: Any) -> tuple[Any, Any]:
    if isinstance(part, tuple | list) and len(part) == 2 and not isinstance(part[0], tuple):
        return part[0], part[1]
    try:
        is_indexed = hasattr(part, "__getitem__") and not isinstance(part, torch.utils.data.IterableDataset)
        items = (part[index] for index in range(len(part))) if is_indexed else part
        pairs = [(image, _as_array(label)) for image, label in items]
    except (TypeError, ValueError):
        raise UsageError(
            f"Cannot read data of type {type(part).__name__}. Pass a path, (images, labels), or a Dataset "
            "of (image, label) pairs."
        ) from None
    return [image for image, _ in pairs], [label for _, label in pairs]


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, Image.Image):
        return from_pillow(value).pixels
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    return np.asarray(value)


def as_stacks(images: Any) -> list[np.ndarray]:
    if isinstance(images, list | tuple):
        return [_to_channels_last(_as_array(image)[None]) for image in images]
    return [_to_channels_last(_as_array(images))]


def _to_channels_last(stack: np.ndarray) -> np.ndarray:
    """Return `stack` as N,H,W,C, inferring the channel axis from its shape."""
    if stack.ndim == 2:
        return unflatten(stack)
    if stack.ndim == 3:
        return stack[..., None]
    if stack.ndim == 5:
        raise UsageError(
            f"Arrays of shape {stack.shape} are 3-D volumes, and only 2-D images are classified."
        )
    if stack.ndim != 4:
        raise UsageError(f"Images should be N,H,W or N,H,W,C or N,C,H,W; their shape is {stack.shape}.")
    _, first, second, last = stack.shape
    is_channels_first = first < last if (first == second) == (second == last) else second == last
    if min(first, last) <= 4:
        is_channels_first = first < last
    return stack.transpose(0, 2, 3, 1) if is_channels_first else stack


def unflatten(rows: np.ndarray, size: tuple[int, int] | None = None) -> np.ndarray:
    """Return `rows` of pixels as N,H,W,C images, which are square if possible and otherwise of `size`."""
    count, length = rows.shape
    shapes = [(round((length / channels) ** 0.5),) * 2 + (channels,) for channels in (1, 3)]
    for height, width, channels in shapes + [(*size, channels) for channels in (1, 3) if size]:
        if height * width * channels == length:
            interleaved = rows.reshape(count, height, width, channels)
            planar = rows.reshape(count, channels, height, width).transpose(0, 2, 3, 1)
            return min(interleaved, planar, key=_compute_total_variation)
    raise UsageError(
        f"Rows of {length} values are not square grey or colour images. "
        "Leave out columns that are not pixels, or give --image-size HEIGHTxWIDTH."
    )


def _compute_total_variation(images: np.ndarray) -> float:
    """Return the total variation of `images`, which is lower for the correct channel order."""
    sample = images[:200].astype(np.float32)
    return sum(float(np.abs(np.diff(sample, axis=axis)).sum()) for axis in (1, 2))


def _to_label_names(targets: Any) -> list[str]:
    """Return a label string for each of `targets`, which are numbers, names or multi-hot rows."""
    labels = _as_array(targets)
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all():
        return [join_findings(map(str, row.nonzero()[0])) for row in labels]
    if labels.size != len(labels):
        raise UsageError(
            f"Labels of shape {labels.shape} are multi-label targets, and each image needs exactly one "
            "class. Pass the one column to predict."
        )
    if labels.dtype.kind == "f" and (labels != labels.round()).any():
        raise UsageError("Some labels are NaN or fractions. Each image needs a whole number or a name.")
    values = labels.ravel().tolist()
    text = {value: as_text(value) for value in set(values)}
    names = [text[value] for value in values]
    if "" in text.values():
        raise UsageError(f"Image {names.index('') + 1} has no label. Label it or leave it out.")
    return names
