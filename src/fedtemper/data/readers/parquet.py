"""Parquet files: Hugging Face's layout with an image column, a pixel table or a manifest."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedtemper.config.settings import DataSettings
from fedtemper.data.decode import ImageFile, has_image_header
from fedtemper.data.names import parse_split_names
from fedtemper.data.readers.arrays import unflatten, with_declared_classes
from fedtemper.data.readers.columns import find_columns
from fedtemper.data.readers.files import FileFinder
from fedtemper.data.readers.labels import join_findings
from fedtemper.data.readers.manifest import read_manifest
from fedtemper.data.readers.pixel_tables import MIN_PIXELS, is_manifest_row, list_pixel_columns
from fedtemper.data.readers.sheets import Row, check_width
from fedtemper.data.readers.table import Table, build_records
from fedtemper.data.records import Embedded, Records, as_text
from fedtemper.errors import UsageError, format_list

_ROWS_SEARCHED = 50
_MAX_PATH_LENGTH = 4096


def read_parquet(paths: list[Path], settings: DataSettings) -> Records:
    with _convert_arrow_errors(paths):
        return _read_shards(paths, settings)


def read_manifest_rows(path: Path) -> list[Row]:
    with _convert_arrow_errors([path]):
        if _find_image_column(path):
            raise UsageError(
                f"{path} holds the images themselves. Save them as files, or use `evaluate --data`."
            )
        return _to_rows(pq.read_table(path))


def has_image_column(path: Path) -> bool:
    try:
        return _find_image_column(path) is not None
    except pa.ArrowException:
        return False


@contextmanager
def _convert_arrow_errors(paths: list[Path]) -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise UsageError(
            f"Cannot read {format_list(paths, max_count=3)} as one Parquet table: {error}"
        ) from None


def _read_shards(paths: list[Path], settings: DataSettings) -> Records:
    """Return the records in the Parquet `paths`, which hold a manifest, a pixel table or embedded images."""
    splits = _assign_shard_splits(paths)
    main = next((path for path in paths if splits.get(path) == "train"), paths[0])
    schema = pq.read_schema(main)
    header = schema.names
    check_width(len(header))
    roles = find_columns(header, settings)
    notes: list[str] = []
    if "label" in roles:
        paths, notes = _drop_unlabeled_splits(paths, splits, header[roles["label"]], schema)
    row_splits = (
        [splits[path] for path in paths for _ in range(pq.read_metadata(path).num_rows)] if splits else None
    )

    def read(columns: list[str]) -> pa.Table:
        return pa.concat_tables(pq.read_table(path, columns=columns) for path in paths)

    @cache
    def read_cells(column: int) -> list[str]:
        return _to_texts(read([header[column]])[0], _get_class_names(schema, header[column]))

    lines = range(1, sum(pq.read_metadata(path).num_rows for path in paths) + 1)
    table = Table(paths[0].name, header, lines, read_cells)
    image_column = _find_image_column(main)
    finder = FileFinder(settings.data_dir or str(paths[0].parent))
    if image_column is None and (
        len(header) <= MIN_PIXELS or _is_manifest(paths[0], header, finder, settings)
    ):
        records = read_manifest(table.name, _to_rows(read(header)), finder, settings)
    elif image_column is None:
        records = build_records(table, _require_label(roles, header), [], settings)
        columns = read([header[n] for n in list_pixel_columns(header, roles)]).columns
        values = np.stack([column.to_numpy() for column in columns], 1)
        records = replace(records, arrays=[unflatten(values, settings.image_size)], owns_arrays=True)
    else:
        roles.pop("file", None)
        spare = [n for n, field in enumerate(schema) if n not in roles.values() and not _is_image(field.type)]
        embedded = Embedded(list(map(str, paths)), lambda: _iter_images(paths, image_column))
        records = replace(
            build_records(table, roles, spare, settings),
            embedded=embedded,
            files=_read_image_names(paths, image_column),
        )
    records = replace(records, splits=records.splits or row_splits, notes=records.notes + notes)
    names = _get_class_names(schema, header[roles["label"]]) if "label" in roles else None
    is_single = names and not pa.types.is_nested(schema.field(roles["label"]).type)
    return with_declared_classes(records, names) if names and is_single else records


def _require_label(roles: dict[str, int], header: list[str]) -> dict[str, int]:
    if "label" not in roles:
        raise UsageError(f"Which column is the label? Give --label-column (found: {format_list(header)}).")
    return roles


def _is_manifest(path: Path, header: list[str], finder: FileFinder, settings: DataSettings) -> bool:
    first = next(pq.ParquetFile(path).iter_batches(1))
    return is_manifest_row(header, [_to_texts(column)[0] for column in first.columns], finder, settings)


def _to_rows(table: pa.Table) -> list[Row]:
    columns = (
        _to_texts(table[n], _get_class_names(table.schema, name)) for n, name in enumerate(table.column_names)
    )
    return list(enumerate([table.column_names, *map(list, zip(*columns, strict=True))]))


def _to_texts(column: pa.Array | pa.ChunkedArray, names: list[str] | None = None) -> list[str]:
    if getattr(column.type, "unit", None) == "ns":  # finer than Python's times
        column = column.cast(pa.string())
    return [_to_cell_text(cell, names) for cell in column.to_pylist()]


def _to_cell_text(cell: Any, names: list[str] | None) -> str:
    if isinstance(cell, list):
        return join_findings(
            names[item] if names and isinstance(item, int) else _to_cell_text(item, None) for item in cell
        )
    if isinstance(cell, dict) and "bytes" in cell:  # Hugging Face's image, where it stays a file
        return as_text(cell.get("path"))
    return as_text(cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell)


def _get_class_names(schema: pa.Schema, column: str) -> list[str] | None:
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    feature = described.get("info", {}).get("features", {}).get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return feature.get("names")


def _is_image(data_type: pa.DataType) -> bool:
    is_struct = pa.types.is_struct(data_type) and data_type.get_field_index("bytes") >= 0
    return is_struct or pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type)


def _find_image_column(path: Path) -> str | None:
    """Return the binary column that holds images, preferring one named image, or None."""
    candidates = [field.name for field in pq.read_schema(path) if _is_image(field.type)]
    named = [name for name in candidates if name.lower() in ("image", "img")]
    for name in named or candidates:
        for cell in islice(_iter_images([path], name), _ROWS_SEARCHED):
            if has_image_header(cell) or (named and len(cell.content or b"") > _MAX_PATH_LENGTH):
                return name
    return None


def _assign_shard_splits(paths: list[Path]) -> dict[Path, str]:
    """Return the split of each shard from its name or its directory. It is empty if none names one."""
    if len(paths) == 1:
        return {}
    by_stem = parse_split_names(path.stem for path in paths)
    by_directory = parse_split_names(path.parent.name for path in paths)
    splits, configs = {}, set()
    for path in paths:
        if path.stem in by_stem:
            splits[path] = by_stem[path.stem]
            configs.add(path.parent.parent if path.parent.name in by_directory else path.parent)
        elif path.parent.name in by_directory:
            splits[path] = by_directory[path.parent.name]
            configs.add(path.parent.parent)
    if len(configs) > 1:
        raise UsageError(
            "These shards are of several configs. Point --data at one of them: "
            f"{format_list(sorted(configs))}."
        )
    return {path: splits.get(path, "") for path in paths} if splits else {}


def _drop_unlabeled_splits(
    paths: list[Path], splits: dict[Path, str], label: str, schema: pa.Schema
) -> tuple[list[Path], list[str]]:
    """Return `paths` without held-out shards whose labels are all missing or -1, and notes on those."""

    def is_unlabelled(path: Path) -> bool:
        if label not in pq.read_schema(path).names:
            return True
        values = set(pc.unique(pq.read_table(path, columns=[label])[0]).to_pylist())
        return values <= ({None, -1} if _get_class_names(schema, label) else {None})

    is_single = not pa.types.is_nested(schema.field(label).type)
    dropped = [
        path for path in paths if is_single and splits.get(path, "train") != "train" and is_unlabelled(path)
    ]
    retained = [path for path in paths if path not in dropped]
    if unknown := [path.name for path in retained if splits.get(path) == ""]:
        raise UsageError(
            f"Which split is {format_list(unknown, max_count=3)}? Put train, val or test in the name, or "
            "move it away."
        )
    names = format_list([path.name for path in dropped], max_count=3)
    return retained, [f"Left out {names}, whose images have no labels."] if dropped else []


def _read_image_names(paths: list[Path], column: str) -> list[str] | None:
    """Return each image's original file name if every row has one, and otherwise None."""
    data_type = pq.read_schema(paths[0]).field(column).type
    if not pa.types.is_struct(data_type) or data_type.get_field_index("path") < 0:
        return None
    names = [
        name for path in paths for name in pq.read_table(path, columns=[f"{column}.path"])[0].to_pylist()
    ]
    return names if all(names) else None


def _iter_images(paths: list[Path], column: str) -> Iterator[ImageFile]:
    for path in paths:
        batches = pq.ParquetFile(path).iter_batches(256, columns=[column])
        for row, cell in enumerate((cell for batch in batches for cell in batch[0].to_pylist()), 1):
            yield ImageFile(
                f"{path.name} row {row}", (cell["bytes"] if isinstance(cell, dict) else cell) or b""
            )
