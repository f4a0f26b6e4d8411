"""Detects two sites that use different names for one class, which would be trained as two classes."""

from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from itertools import combinations

from fedtemper.data.class_names import get_comparison_key
from fedtemper.data.names import split_words
from fedtemper.errors import UsageError, format_list

_ALIKE = 0.8
_NEGATIONS = {"no", "non", "not", "without"}


def validate_class_names(classes: Mapping[str, Collection[str]]) -> None:
    """Raise `UsageError` if two sites' names in `classes` appear to mean the same class."""
    vocabularies = dict(reversed([(frozenset(names), site) for site, names in classes.items()]))
    for (other_names, other), (site_names, site) in combinations(vocabularies.items(), 2):
        # A site that holds both names has said that it means two classes.
        apart = [
            (site_name, name)
            for site_name in sorted(site_names - other_names)
            for name in sorted(other_names - site_names)
            if not any(site_name in names and name in names for names in vocabularies)
        ]
        alike = [(site_name, name) for site_name, name in apart if _are_alike(site_name, name)]
        if alike:
            description = f"{alike[0][0]!r} at {site} and {alike[0][1]!r} at {other}"
        elif _are_possible_translations(site_names, other_names) and len(apart) == len(site_names) ** 2:
            description = (
                f"{format_list(sorted(site_names))} at {site} and "
                f"{format_list(sorted(other_names))} at {other}"
            )
        else:
            continue
        raise UsageError(
            f"These look like two names for the same: {description}. Rename one site's classes, or serve "
            "with --distinct-classes if they do differ."
        )


def _are_alike(one: str, other: str) -> bool:
    """Return whether the names have one comparison key, or differ by about a letter or by added words."""
    shorter, longer = sorted(map(get_comparison_key, (one, other)), key=len)
    if shorter == longer:
        return True
    first, second = split_words(one), split_words(other)
    if first == second:  # they differ in a sign or symbol, as HER2+ and HER2- do
        return False
    if first and second and (set(first) < set(second) or set(second) < set(first)):
        return not _NEGATIONS & (set(first) ^ set(second))
    is_numbered = any(word.isdigit() or len(word) <= 2 for word in set(first) ^ set(second))
    is_prefixed = longer.endswith(shorter)  # as abnormal and atypical are
    return not (is_numbered or is_prefixed) and SequenceMatcher(None, shorter, longer).ratio() >= _ALIKE


def _are_possible_translations(site_names: Collection[str], other_names: Collection[str]) -> bool:
    """Return whether two disjoint name lists have the same length and are not all numbers."""
    are_numbers = all(name.isdecimal() for name in (*site_names, *other_names))
    return len(site_names) == len(other_names) > 1 and not are_numbers
