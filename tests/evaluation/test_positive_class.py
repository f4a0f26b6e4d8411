import numpy as np
import pytest
from helpers import QUICK, make_linear_model, make_random_image

import fedtemper
from fedtemper import UsageError
from fedtemper.cli.output import print_run
from fedtemper.evaluation.positive_class import resolve_positive_class


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("normal", "abnormal"),
        ("Healthy", "Cancer"),
        ("healthy control", "cancer"),
        ("Normal controls", "non-small cell carcinoma"),
        ("benign tissue", "triple negative"),
        ("0_normal", "1_pneumonia"),
        ("no", "yes"),
        ("negative", "positive"),
        ("no_tumor", "glioma"),
        ("notumor", "glioma"),
        ("No Finding", "Nodule"),
        ("NonDemented", "Demented"),
        ("not Mass", "Mass"),
        ("without DR", "with DR"),
        ("tumour-free", "tumor"),
        ("HER2-", "HER2+"),
        ("COVID negative", "COVID positive"),
        ("normal", "not normal"),
        ("healthy", "unhealthy"),
    ],
)
def test_names_identify_positive_class(negative, positive):
    for classes in ((negative, positive), (positive, negative)):
        assert resolve_positive_class(classes, None, "sensitivity=0.9") == positive


@pytest.mark.parametrize(
    "classes",
    [
        ("0", "1"),
        ("-1", "1"),
        ("cat", "dog"),
        ("melanoma", "nevus"),
        ("benign", "normal"),
        ("luminal", "triple negative"),
        ("alzheimer", "normal pressure hydrocephalus"),
        ("good control", "poor control"),
        ("non-survivor", "survivor"),
        ("nodule", "mass"),
        ("adenocarcinoma", "non-Hodgkin lymphoma"),
    ],
)
def test_ambiguous_names_require_positive_class(classes):
    assert resolve_positive_class(classes, None) is None
    with pytest.raises(UsageError, match="--positive-class"):
        resolve_positive_class(classes, None, "sensitivity=0.9")


def test_requested_class_matches_any_spelling():
    assert resolve_positive_class(("normal", "tumor"), "Tumour", "sensitivity=0.9") == "tumor"


def test_operating_point_rejects_three_classes():
    with pytest.raises(UsageError, match="--positive-label"):
        resolve_positive_class(("a", "b", "c"), None, "specificity=0.9")


@pytest.mark.parametrize("labels", [(0, 1), (-1, 1)])
def test_numeric_labels_display_recall_and_no_sensitivity(labels, capsys):
    data = make_random_image(0, (120, 8, 8)), np.tile(labels, 60)
    run = fedtemper.train(**QUICK | {"model": make_linear_model, "clients": 1}, data=data)
    print_run(run)
    for text in (capsys.readouterr().out, fedtemper.write_report(run).read_text()):
        assert all(f"Recall of class {label}" in text for label in labels)
        assert "Sensitivity to" not in text and "PPV at" not in text
    assert run.result["detection"]["positive"] == "1" and "positive-class" in run.result["warnings"]
    with pytest.raises(UsageError, match="--positive-class"):
        fedtemper.load_model(run, model=make_linear_model, operating_point="sensitivity=0.9")
