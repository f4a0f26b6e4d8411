"""Comparison and validation of class, site and subgroup names, within a data set and across sites."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches

from fedtemper.data.names import is_placeholder, normalize_name, split_words
from fedtemper.errors import UsageError, format_list

NameKey = Callable[[str], str]

_ROMAN_NUMERALS = {"i": "1", "ii": "2", "iii": "3", "iv": "4"}
# Applied to words of at least five letters: plurals, then British to American spellings.
_WORD_VARIANTS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<![siu])s$", ""),
        (r"our", "or"),
        (r"[ao]e(?=.)", "e"),
        (r"(?<=[iy])s(?=e$|ed$|ing$|ation$)", "z"),
        (r"(?<=[bt])re$", "er"),
        (r"leuc", "leuk"),
    )
]
_TOKEN = re.compile(
    r"[^\W\d_]+"  # a word
    r"|(?:(?<!\S)-)?\d+(?:[.,]\d+)*"  # a number, with its sign
    r"|-(?! ?\w)"  # a minus sign, as in HER2-, but not a hyphen
    r"|[^\w\s'\u2019?!*.,:;()\[\]/&-]"  # any other symbol, such as + or <
)


def get_comparison_key(name: str) -> str:
    """Return a key that is equal for two spellings of one name.

    It ignores letter case, accents on Latin letters, separators, leading zeros, plurals and British
    spellings. It keeps signs and the boundaries between numbers, so HER2+ differs from HER2-, and 1-2 from
    12.
    """
    text = unicodedata.normalize("NFD", normalize_name(name).casefold())
    text = re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", text)
    text = re.sub(r"[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFC", text))
    first_token, *other_tokens = _TOKEN.findall(text) or [text]
    tokens = [first_token, *(_ROMAN_NUMERALS.get(token, token) for token in other_tokens)]
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(map(_normalize_token, tokens)))


def _normalize_token(token: str) -> str:
    if token[-1:].isdigit():
        return re.sub(r"^(-?)0+(?=\d)", r"\1", token).replace(",", ".")
    for pattern, replacement in _WORD_VARIANTS if len(token) >= 5 else ():
        token = pattern.sub(replacement, token)
    return token


def find_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that equals `name`, or else the first with the same comparison key, or None."""
    candidates = list(candidates)
    if name in candidates:
        return name
    key = get_comparison_key(name)
    return next((candidate for candidate in candidates if get_comparison_key(candidate) == key), None)


def merge_spellings(names: Sequence[str], key: NameKey = get_comparison_key) -> Sequence[str]:
    """Return `names`, with each replaced by the most frequent of the spellings that have the same `key`."""
    counts = Counter(names)
    by_preference = sorted(counts, key=lambda name: (-counts[name], normalize_name(name) != name, name))
    preferred: dict[str, str] = {}
    spelling = {name: preferred.setdefault(key(name), name) for name in by_preference}
    return names if len(preferred) == len(counts) else [spelling[name] for name in names]


def normalize_labels(labels: Sequence[str], label_case: str, key: NameKey) -> Sequence[str]:
    """Return `labels` with one spelling for each class.

    Args:
        labels: One for each image.
        label_case: "refuse", "merge" or "keep", for distinct labels that have the same `key`.
        key: Returns the comparison key of a label.
    """
    labels = merge_spellings(labels, normalize_name)
    if label_case == "keep":
        return labels
    distinct = sorted(set(labels))
    placeholders = [
        name
        for name in distinct
        if is_placeholder(name) or name == "NA" or (name == "-" and "+" not in distinct)
    ]
    if placeholders:
        raise UsageError(
            f"{sum(label in placeholders for label in labels):,} images have {format_list(placeholders)} for "
            "a label. Label them or leave them out, or give --label-case keep if that is a class."
        )
    spellings = defaultdict(list)
    for name in distinct:
        spellings[key(name)].append(name)
    conflicts = [" and ".join(group) for group in spellings.values() if len(group) > 1]
    if conflicts and label_case == "refuse":
        raise UsageError(
            "Labels differ only in letter case, punctuation or spelling: "
            f"{format_list(conflicts, separator='; ')}. Use --label-case merge if they are one class, or "
            "--label-case keep if not."
        )
    return merge_spellings(labels, key)


def raise_if_misspelled(names: Sequence[str], category: str) -> None:
    """Raise `UsageError` for a name of one or two images that resembles a far more frequent one."""
    counts = Counter(names)
    for rare_name, count in counts.items():
        is_numbered = any(
            word.isdigit() or len(word) == 1 for word in split_words(rare_name)
        )  # as in "Lab B"
        if count <= 2 and not is_numbered:
            frequent_names = [name for name, other_count in counts.items() if other_count >= 10 * count]
            if matches := get_close_matches(rare_name, frequent_names, n=1, cutoff=0.8):
                raise UsageError(
                    f"Only {count} of the images has the {category} {rare_name!r}. Did you mean "
                    f"{matches[0]!r}? Correct it, or give --label-case keep if it is intended."
                )
