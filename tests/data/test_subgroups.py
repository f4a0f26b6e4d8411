from pathlib import Path

import pytest
from helpers import load_test_data, make_random_image, save_image

from fedtemper import UsageError

AGES = range(5, 65)
DECADES = [f"{age // 10 * 10} to {age // 10 * 10 + 9}" for age in AGES]


def get_groups(cells):
    for n in range(len(cells)):
        save_image(Path(f"{n}.png"), make_random_image(n))
    rows = (f"{n}.png;{'ab'[n % 2]};{cell}\n" for n, cell in enumerate(cells))
    Path("table.csv").write_text("file;label;Age\n" + "".join(rows))
    return list(load_test_data("table.csv", subgroups="Age", near_copies=False).subgroups["Age"])


@pytest.mark.parametrize("form", ["{}", "{}.9", "{},5", "{:.18e}", "{:.2E}", "{:03}Y", "{} years", "{}yo"])
def test_ages_fall_into_decades_however_they_are_written(form):
    assert get_groups([form.format(age) for age in AGES]) == DECADES


def test_age_in_days_weeks_or_months_counts_in_years():
    cells = [*(f"{age:03}Y" for age in AGES), "020D", "030W", "018M", "130M"]
    assert get_groups(cells) == [*DECADES, "0 to 9", "0 to 9", "0 to 9", "10 to 19"]


def test_small_measures_are_named_as_ranges_that_they_are():
    assert get_groups([n / 10 for n in range(1, 19)]) == ["0 to 0.9"] * 9 + ["1 to 1.9"] * 9


@pytest.mark.parametrize("mark", ",.")
def test_ambiguous_thousands_separator_is_rejected(mark):
    with pytest.raises(UsageError, match="in thousands"):
        get_groups([f"{grams:,}".replace(",", mark) for grams in range(850, 4000, 100)])


@pytest.mark.parametrize("cells", [("1,5", "1.5", "3,0", "3.0"), ("HER2+", "HER2 +", "HER2-", "HER2 -")])
def test_spellings_of_one_group_are_merged(cells):
    first, second, third, fourth = get_groups(cells * 5)[:4]
    assert first == second != third == fourth
