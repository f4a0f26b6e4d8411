"""Protection from stray cells in xlsx files. calamine allocates the whole rectangle up to the last cell."""

import io
import re
import zipfile
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from string import ascii_uppercase

_MAX_CELLS_PER_XML_BYTE = 4
_UNMOVED_COLUMN_COUNT = 52  # A to AZ keep their numbers, for --label-column N and the like
_REFERENCE_ATTRIBUTE = re.compile(rb' (?:r|ref)="[A-Z0-9:]+"')
_COLUMN_NAMES = [
    "".join(letters).encode() for length in (1, 2, 3) for letters in product(ascii_uppercase, repeat=length)
]


def remove_gaps(path: Path) -> tuple[Path | io.BytesIO, Sequence[int]]:
    """Return the workbook at `path` and the original number of each of its rows.

    If the workbook is an xlsx file whose cells span a far larger rectangle than they fill, the result is a
    copy without the unused rows and columns.
    """
    unchanged = path, range(1, 2**31)
    if path.suffix.lower() not in (".xlsx", ".xlsm") or not zipfile.is_zipfile(path):
        return unchanged
    with zipfile.ZipFile(path) as archive:
        sheets = {name: archive.read(name) for name in archive.namelist() if "worksheets/" in name}
        if not any(map(_is_sparse, sheets.values())):
            return unchanged
        references = b" ".join(
            match for xml in sheets.values() for match in _REFERENCE_ATTRIBUTE.findall(xml)
        )
        row_numbers = sorted(set(map(int, re.findall(rb"\d+", references))))
        used_columns = {*re.findall(rb"[A-Z]+", references), *_COLUMN_NAMES[:_UNMOVED_COLUMN_COUNT]}
        renamed = dict(
            zip(sorted(used_columns, key=lambda name: (len(name), name)), _COLUMN_NAMES, strict=False)
        )
        renamed |= {b"%d" % index: b"%d" % rank for rank, index in enumerate(row_numbers, 1)}

        def rewrite_reference(attribute: re.Match[bytes]) -> bytes:
            return re.sub(rb"[A-Z]+|\d+", lambda match: renamed.get(match[0], match[0]), attribute[0])

        with zipfile.ZipFile(copy := io.BytesIO(), "w") as output:
            for name in archive.namelist():
                is_sheet = name in sheets
                content = (
                    _REFERENCE_ATTRIBUTE.sub(rewrite_reference, sheets[name])
                    if is_sheet
                    else archive.read(name)
                )
                output.writestr(name, content)
    copy.seek(0)
    return copy, row_numbers


def _is_sparse(xml: bytes) -> bool:
    last_reference = re.match(rb' r="[A-Z]*(\d+)"', xml[xml.rfind(b' r="') :][:20])
    column_names = set(re.findall(rb' r="([A-Z]{2,3})\d', xml))
    column_count = max(map(_COLUMN_NAMES.index, column_names), default=len(ascii_uppercase))
    return bool(last_reference and int(last_reference[1]) * column_count > _MAX_CELLS_PER_XML_BYTE * len(xml))
