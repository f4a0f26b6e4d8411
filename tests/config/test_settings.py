import re
from pathlib import Path

import pytest

from fedtemper import UsageError
from fedtemper.config.recipes import RECIPES
from fedtemper.config.resolve import merge_settings, resolve_settings, to_toml
from fedtemper.config.study import plan_study


def test_flags_override_file_and_file_overrides_recipe():
    Path("s.toml").write_text('recipe = "gear"\nrounds = 7\nweight-decay = 0.5\nepsilon = "4/255"')
    settings = resolve_settings(merge_settings({"rounds": "9"}, "s.toml"))
    assert (settings.rounds, settings.weight_decay, settings.method) == (9, 0.5, "gear")
    assert settings.epsilon == 4 / 255


@pytest.mark.parametrize("recipe", RECIPES)
def test_settings_round_trip_through_toml(recipe):
    settings = resolve_settings({"recipe": recipe, "image_size": "16x24", "window": "-5,9"})
    Path("s.toml").write_text(to_toml(settings))
    assert resolve_settings(merge_settings({}, "s.toml")) == settings


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"epsilon": "8"}, "Did you mean 8/255?"),
        ({"epsilon": "1/0"}, "a number or a fraction"),
        ({"epsilon": -0.1}, "from 0 to 0.5"),
        ({"beta": float("nan")}, "finite"),
        ({"round": 3}, "Did you mean rounds?"),
        ({"rounds": 0}, "greater than 0"),
        ({"recipe": "gaer"}, "Did you mean gear?"),
        ({"aggregator": "scafold"}, "Did you mean scaffold?"),
        ({"model": "resnet"}, "Did you mean resnet18?"),
        ({"attacks": "pgd,fgms"}, "Did you mean fgsm?"),
        ({"scarce_clients": 6}, "at most --clients (5)"),
        ({"data": "mnist", "augment": "shift-flip"}, "mirrored digit"),
    ],
)
def test_invalid_setting_is_rejected_with_fix(given, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        resolve_settings(given)


@pytest.mark.parametrize(
    ("data", "recipe", "epsilon", "augment"),
    [
        ("mnist", "temper", 0.3, "shift"),
        ("mnist", "gear", 0.3, "none"),
        ("cifar10", "gear", 8 / 255, "shift-flip"),
        ("mine.npz", "temper", 8 / 255, "shift"),
    ],
)
def test_built_in_data_sets_epsilon_and_augmentation(data, recipe, epsilon, augment):
    settings = resolve_settings(merge_settings({"data": data, "recipe": recipe}))
    assert (settings.epsilon, settings.augment) == (epsilon, augment)


def test_paths_in_file_are_relative_to_it(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/s.toml").write_text('data = "scans"\nout = "run"')
    assert merge_settings({}, "study/s.toml") == {"data": str(tmp_path / "study/scans"), "out": "study/run"}


@pytest.mark.parametrize(
    ("table", "flags", "expected"),
    [
        ('variants.a = {data = "scans"}', {}, "study/scans"),
        ('vary = {data = ["scans"]}', {}, "study/scans"),
        ("", {"vary": {"data": "scans"}}, "scans"),
    ],
)
def test_study_paths_are_relative_to_its_file(table, flags, expected, tmp_path):
    (config := Path("study/s.toml")).parent.mkdir()
    config.write_text(f"[compare]\n{table}")
    ((label, (run,)),) = plan_study(merge_settings({}, config), flags, config).rows.items()
    assert run["data"] == str(tmp_path / expected)
    assert str(tmp_path) not in label


def test_leading_tilde_is_not_always_expanded(tmp_path):
    assert merge_settings({"data": "~$labels.xlsx"})["data"] == str(tmp_path / "~$labels.xlsx")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (r'data = "C:\Users\anna"', "single quotes"),
        (r'data = "scans\train.csv"', "single quotes"),
        ("epsilon = 8/255", "single quotes"),
        ("[train]\nrounds = 3", "under no heading"),
        ("rounds = true", "should be a number"),
        ('compare = ["gear"]', "as one table"),
    ],
)
def test_invalid_config_file_error_names_cause(text, message):
    Path("s.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        plan_study(merge_settings({}, "s.toml"), {})


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "experiments").rglob("*.toml")), ids=lambda p: p.name
)
def test_every_experiment_file_is_valid_study(path):
    assert plan_study(merge_settings({}, path), {}).rows
