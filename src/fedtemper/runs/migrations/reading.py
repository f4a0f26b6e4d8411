"""The reading rules of older formats, with which their runs find their data unchanged."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fedtemper.data.class_names import NameKey, merge_spellings
from fedtemper.data.names import normalize_name
from fedtemper.data.reading_rules import CURRENT_RULES, ReadingRules
from fedtemper.runs.migrations.legacy_split import recover_legacy_split


def get_reading_rules(format_version: int) -> ReadingRules:
    """Return the rules by which a run directory of `format_version` read its data."""
    if format_version > 3:
        return CURRENT_RULES
    rules = ReadingRules(_get_format_3_key, merges_repeated_rows=False, groups_by_stem=False)
    if format_version == 3:
        return rules
    return replace(
        rules,
        name_key=str.casefold,
        normalize_labels=_merge_on_request,
        rejects_typos=False,
        recover_split=recover_legacy_split,
    )


def _get_format_3_key(name: str) -> str:
    text = re.sub(r"['\u2019]", "", normalize_name(name).casefold())
    return re.sub(r"[\s_?!*]+|(?<=[^\W\d_])[.,]|(?<=[^\W\d_])-(?=\w)", " ", text).strip().replace("  ", " ")


def _merge_on_request(labels: Sequence[str], label_case: str, key: NameKey) -> Sequence[str]:
    return merge_spellings(labels, key) if label_case == "merge" else labels
