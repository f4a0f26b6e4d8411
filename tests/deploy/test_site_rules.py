"""What each side lets through, without a network."""

import stat
from pathlib import Path

import pytest
import torch
from helpers import FORMAT, make_counts, make_random_image, make_site_handler
from hypothesis import given
from hypothesis import strategies as st

from fedtemper import UsageError
from fedtemper.config.arguments import UserCode
from fedtemper.config.image_format import IntensityScale
from fedtemper.config.resolve import resolve_settings
from fedtemper.deploy import api
from fedtemper.deploy.coordinator import agreement
from fedtemper.deploy.coordinator.checks import parse_counts, parse_update
from fedtemper.deploy.coordinator.initialization import build_hello
from fedtemper.deploy.credentials import CoordinatorDirectory, Invitation, serialize_public_key
from fedtemper.deploy.protocol import (
    Assess,
    DataSummary,
    Member,
    Message,
    RequestRejectedError,
    RunAgreement,
    TensorPayload,
    Train,
)
from fedtemper.deploy.site import join as site
from fedtemper.deploy.site.disclosure import suppress_small_classes, to_sent_counts
from fedtemper.errors import FedtemperError
from fedtemper.evaluation.result import build_monitoring_result, has_collapsed
from fedtemper.evaluation.vector import CountsLayout
from fedtemper.federation.messages import ClientSize, RoundPlan
from fedtemper.metrics.counts import WeightedAccuracy, sum_counts
from fedtemper.models.build import compute_model_digest
from fedtemper.progress import SILENT
from fedtemper.workflows.auto_settings import DataStatistics
from fedtemper.workflows.experiment import create_experiment

CLASSES = ("0", "1", "2")


def make_summary(classes, images=100, declared=False, **image_format):
    local = FORMAT.model_copy(update=image_format)
    if local.window and not local.scale:
        top = local.window[1]
        local = local.model_copy(update={"scale": IntensityScale(darkest=top, usual=top, top=top)})
    return DataSummary(
        train_images=images,
        validation_images=0,
        test_images=40,
        classes=classes,
        is_order_declared=declared,
        format=local,
    )


def make_hello(**settings):
    return build_hello(resolve_settings(settings), "north", "0" * 32)


def create_handler(train, test=40):
    data = {
        split: (make_random_image(n, (n, 8, 8)), [1 + i % 2 for i in range(n)])
        for split, n in (("train", train), ("test", test))
    }
    return make_site_handler(data, allow_plain=True, validation=0)


def send_request(handler, category, fields=(), **settings):
    requested = resolve_settings({"model": "tempernet-small", "attacks": "fgsm", **settings})
    experiment = create_experiment(requested, UserCode(), DataStatistics(CLASSES, FORMAT, [50, 50_000], 40))
    agreed = RunAgreement(
        run_key="0" * 32,
        spec=experiment.spec,
        model_digest=compute_model_digest(experiment.network, True),
        client=0,
        members=[Member(name="site", train_images=50), Member(name="other", train_images=50_000)],
    )
    return handler.handle_request(
        category(agreement=agreed, **dict(fields)), experiment.create_trainer().flat.copy_weights()
    )


def test_secrets_are_owner_only_and_never_overwritten():
    api.init("hub", address="fl.example.org:8443")
    invitation = api.invite("hub", "north")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (invitation, Path("hub/server.key"))} == {0o600}
    for mistake in (
        lambda: api.init("hub", address="a:1"),
        lambda: api.init("other", address="no-port"),
        lambda: api.invite("hub", "North"),
        lambda: api.invite("hub", "south", out=invitation),
        lambda: api.invite("hub", "../south"),
        lambda: api.revoke("hub", "south"),
        lambda: api.serve("hub", data="mnist"),
    ):
        with pytest.raises(UsageError):
            mistake()


def test_sites_agree_on_union_of_their_classes_and_one_format():
    summaries = {
        "a": make_summary(["g10"], window=(0, 4095)),
        "b": make_summary(["g2", "g10"], 200, height=16, channels=3, window=(-1000, 900)),
    }
    assert agreement.merge_classes(summaries) == ("g2", "g10")
    assert agreement.merge_classes(summaries | {"c": make_summary(["g10", "g2"], declared=True)}) == (
        "g10",
        "g2",
    )
    agreed = agreement.merge_formats(summaries)
    assert (agreed.shape, agreed.window) == ((3, 16, 8), (-1000, 4095))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("Tumor,normal", "tumor"),
        ("tumour,normal", "tumor,normal"),
        ("no_finding,mass", "No Finding,mass"),
        ("0,1,2,3", "digit_0,digit_1,digit_2,digit_3"),
        ("1,2", "01,02,03"),
        ("glioma,normal", "glioma_tumor,normal"),
        ("benign,malignant", "0,1"),
        ("no,yes", "normal,tumor"),
    ],
)
def test_two_spellings_require_distinct_classes(ours, theirs):
    summaries = {"a": make_summary(ours.split(",")), "b": make_summary(theirs.split(","))}
    with pytest.raises(UsageError, match=r"at a .*--distinct-classes"):
        agreement.merge_classes(summaries)
    assert set(agreement.merge_classes(summaries, are_distinct=True)) == {*f"{ours},{theirs}".split(",")}


@pytest.mark.parametrize(
    "sites",
    [
        ("0,1,2", "3,4,5"),
        ("normal", "abnormal"),
        ("tumor", "no tumor"),
        ("grade 1,grade 2", "grade 2,grade 3"),
        ("type A", "type B"),
        ("melanoma,nevus", "melanoma in situ", "melanoma,melanoma in situ"),
        ("cat,dog", "car,ship", "dog,ship"),
    ],
)
def test_sites_may_have_different_classes(sites):
    summaries = {names: make_summary(names.split(",")) for names in sites}
    assert set(agreement.merge_classes(summaries)) == set(",".join(sites).split(","))


def test_key_files_and_invitations_work_as_windows_saves_them():
    api.init("hub", address="fl.example.org:8443")
    invitation, directory = api.invite("hub", "north"), CoordinatorDirectory("hub")
    before = directory.load_site_keys(), directory.address, Invitation.read(invitation)
    for path in (invitation, Path("hub/sites/north.pub"), directory.address_file):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert (directory.load_site_keys(), directory.address, Invitation.read(invitation)) == before
    assert before[0]["north"] == serialize_public_key(before[2].load_private_key())


@given(st.lists(st.integers(1, 90), min_size=1, max_size=8).filter(lambda sizes: sum(sizes) >= 32))
def test_small_class_counts_are_suppressed(sizes):
    shown = [
        count.images
        for count in suppress_small_classes([WeightedAccuracy(0, n, n, n) for n in sizes])
        if count
    ]
    remainder = sum(sizes) - sum(shown)
    assert min(shown, default=32) >= 32
    assert remainder == 0 or remainder >= 32
    assert remainder == 0 or min(sizes) < 32


@pytest.mark.parametrize(
    "settings", [{"round_images": 1}, {"aggregator": "fedavg", "local_steps": 1, "batch_size": 1}]
)
def test_update_uses_at_least_32_images(settings):
    assert send_request(create_handler(50), Train, {"round": 1}, **settings).body["metrics"]["images"] == 32


def test_counts_under_32_images_are_withheld():
    counts = send_request(create_handler(50), Assess, samples=1).body["counts"]
    assert (counts["natural"]["images"], counts["attacked"]["worst"]["images"]) == (40, 32)
    assert counts["natural_by_class"][1:] == [None, None]
    Path("site").rename("earlier")
    assert send_request(create_handler(50, test=31), Assess).body == {"counts": None}


def round_trip_counts(counts, held_out):
    return parse_counts(to_sent_counts(counts, held_out), CountsLayout(2, ("worst",), 0), held_out)


def test_site_is_weighted_by_images_not_by_sample():
    labels = torch.arange(1000) % 2
    large = make_counts(labels * 0, labels, attacked=torch.arange(100))
    small = make_counts(labels[:100], labels[:100])
    result = build_monitoring_result(
        sum_counts([round_trip_counts(large, 1000), *[round_trip_counts(small, 100)] * 2])
    )
    assert result["robust"] == result["natural"] == pytest.approx(700 / 1200)


@pytest.mark.parametrize("is_perfect", [True, False])
def test_rare_class_that_is_withheld_is_not_mistaken_for_collapse(is_perfect):
    labels = (torch.arange(1000) < 10).long()
    assert has_collapsed(round_trip_counts(make_counts(labels * is_perfect, labels), 1000)) != is_perfect


def test_one_sites_class_metrics_are_not_shown_as_federations():
    shown, withheld = torch.arange(100) % 2, (torch.arange(100) < 10).long()
    parts = [
        round_trip_counts(make_counts(shown, shown), 100),
        round_trip_counts(make_counts(withheld * 0, withheld), 100),
    ]
    assert build_monitoring_result(sum_counts(parts))["balanced"] is None


@pytest.mark.parametrize(
    "false",
    [
        WeightedAccuracy(101, 100, 100, 100),
        WeightedAccuracy(5, 10**9, 10**9, 100),
        WeightedAccuracy(5, 100, 0, 100),
    ],
)
def test_impossible_counts_are_rejected(false):
    labels = torch.arange(100) % 2
    sent = to_sent_counts(make_counts(labels, labels), 100).model_copy(update={"natural": false})
    with pytest.raises(ValueError, match="its counts"):
        parse_counts(sent, CountsLayout(2, ("worst",), 0), 100)


def make_high_bit_depth_site(top, bits=None):
    scale = IntensityScale(bits=bits, is_declared=bool(bits), darkest=top / 2, usual=top * 0.9, top=top)
    return make_summary(["a"], window=(0, top), scale=scale)


def test_declared_scales_are_merged_and_others_rejected():
    agreed = agreement.merge_formats(
        {"north": make_high_bit_depth_site(4095, bits=12), "south": make_high_bit_depth_site(65535)}
    )
    assert (agreed.window, agreed.scale.bits) == ((0, 65535), 16)
    with pytest.raises(UsageError, match=r"south reaches .* north only"):
        agreement.merge_formats(
            {"north": make_high_bit_depth_site(4095), "south": make_high_bit_depth_site(65535)}
        )


def test_small_site_is_rejected_with_reason():
    with pytest.raises(RequestRejectedError, match="31 distinct training images, and needs 32"):
        create_handler(31).handle_request(make_hello(), {})


@pytest.mark.parametrize("sent", [{"model": "trap:build"}, {"method": "trap:Method"}])
def test_coordinator_cannot_name_code(sent):
    with pytest.raises(RequestRejectedError, match="runs only code that its operator names"):
        create_handler(50).handle_request(make_hello(**sent), {})


class MockTransport:
    def __init__(self, message):
        self.receive, self.sent = lambda _: message, []
        self.send_response = self.sent.append


@pytest.mark.parametrize("extra", [{"data": "mnist"}, {"init": "other"}, {"channels": -1}])
def test_request_with_path_or_wrong_value_is_rejected(extra):
    line = MockTransport(Message("hello", make_hello().to_message().body | extra))
    with pytest.raises(RequestRejectedError, match="cannot read"):
        site._handle_next_message(line, create_handler(50), SILENT)
    assert [message.body for message in line.sent] == [{"reason": "unreadable"}]


def test_exception_text_is_not_sent(monkeypatch):
    handler, line = create_handler(50), MockTransport(make_hello().to_message())
    monkeypatch.setattr(handler, "handle_request", lambda *_: int("patient-17.png"))
    with pytest.raises(FedtemperError, match="patient-17"):
        site._handle_next_message(line, handler, SILENT)
    assert [message.body for message in line.sent] == [{"reason": "error"}]


def test_another_version_is_rejected():
    with pytest.raises(UsageError, match=r"runs fedtemper '0\.0\.1'"):
        site._handle_next_message(
            MockTransport(Message("hello", version="0.0.1")), create_handler(50), SILENT
        )


@pytest.mark.parametrize(
    ("update", "message"),
    [
        ({"parameters": torch.zeros(3), "images": torch.zeros(1)}, "keys"),
        ({"parameters": torch.zeros(4)}, "shapes"),
        ({"parameters": torch.zeros(3).long()}, "types"),
        ({"parameters": torch.tensor([0, torch.nan, 0])}, "not finite"),
    ],
)
def test_malformed_update_is_rejected(update, message):
    with pytest.raises(ValueError, match=message):
        check_reply(update)


def check_reply(update, **metrics):
    message = Message("answer", {"metrics": {"images": 40, **metrics}}, TensorPayload(update))
    return parse_update(message, {"parameters": torch.zeros(3)}, RoundPlan(1, 0, 1, 40), ClientSize(100))


@pytest.mark.parametrize(
    "metrics",
    [
        {"loss": 1e12},
        {"loss": float("nan")},
        {"images": 0},
        {"images": 10**6},
        {"probed": 48},
        {"broken_by_any_attack": -1},
    ],
)
def test_impossible_metrics_are_rejected(metrics):
    assert check_reply({"parameters": torch.zeros(3)}, loss=90).metrics.loss == 90
    with pytest.raises(ValueError):
        check_reply({"parameters": torch.zeros(3)}, **metrics)
