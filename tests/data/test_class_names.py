import pytest
from helpers import load_test_data, make_random_image

from fedtemper import UsageError
from fedtemper.data.class_names import get_comparison_key
from fedtemper.deploy.coordinator.class_name_validation import validate_class_names

SYNONYMS = [
    ("HER2+", "HER2 +"),
    ("HER2-", "her2 \u2212"),
    ("COVID-19", "COVID19"),
    ("Grade 1", "Grade1"),
    ("Grade 02", "grade II"),
    ("tumor", "tumour"),
    ("hemorrhage", "Haemorrhages"),
    ("Oedema", "edema"),
    ("b\u00e9nin", "benin"),
    ("no_tumor", "NoTumor"),
    ("1-2", "1 2"),
]
DISTINCT_NAMES = [
    ("HER2+", "HER2-"),
    ("HER2", "HER2-"),
    ("ER+/PR-", "ER-/PR+"),
    ("-1", "1"),
    ("1-2", "12"),
    ("1.5", "15"),
    ("3+4", "34"),
    ("<50", ">50"),
    ("I", "1"),
    ("normal", "abnormal"),
    ("\u0915\u093f", "\u0915\u0940"),
]


@pytest.mark.parametrize("names", SYNONYMS)
def test_two_spellings_are_rejected_or_merged(names):
    data = make_random_image(0, (30, 8, 8)), [*names, "other"] * 10
    with pytest.raises(UsageError, match="--label-case merge"):
        load_test_data(data)
    assert len(load_test_data(data, label_case="merge").classes) == 2
    with pytest.raises(UsageError, match="two names for the same"):
        validate_class_names({"north": [names[0], "other"], "south": [names[1], "other"]})


@pytest.mark.parametrize("names", DISTINCT_NAMES)
def test_distinct_names_have_distinct_keys(names):
    assert get_comparison_key(names[0]) != get_comparison_key(names[1])


def test_signs_distinguish_classes_across_sites():
    assert validate_class_names({"north": ["HER2+", "other"], "south": ["HER2-", "other"]}) is None
