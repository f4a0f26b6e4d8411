"""A coordinator that keeps all that it receives, and one that asks for what it should not."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import InProcessTransport, deploy, load_test_data, make_site_handler, read_summand

import fedtemper
from fedtemper import FedtemperError, UsageError
from fedtemper.config.arguments import UserCode
from fedtemper.config.settings import AttackSettings
from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
from fedtemper.deploy.coordinator.evaluate import evaluate_at_sites
from fedtemper.deploy.protocol import REQUESTS, Assess, RequestRejectedError, Train
from fedtemper.federation.client import Client
from fedtemper.privacy.roster import compute_fingerprint
from fedtemper.privacy.summand import MaskMismatchError, add_summands
from fedtemper.progress import SILENT
from fedtemper.tensors import read_tensors

NAMES = ("east", "north", "south", "west", "centre", "bay", "cape")
# Each round's gradient is of all images and has nothing random in it: the worst case for differences.
PLAIN = {"model": "tempernet-small", "rounds": 3, "attacks": "fgsm", "epsilon": 0, "augment": "none"}
PLAIN |= {"round_images": 10_000, "calibrate": False, "precision": "float32"}
IMPATIENT = WaitPolicy(quorum=2, timeout=0.01)


def make_site_data(name, more_tests=0):
    """60 training images of three classes, in shares of the site's own, and 12 to test."""
    digits, index = load_test_data("digits").images, NAMES.index(name)
    images, labels = digits.get_stored().numpy()[index::7], digits.labels.numpy()[index::7] % 3
    order = np.argsort(labels != index % 3, kind="stable")
    train, test = np.r_[order[:40], order[-20:]], np.r_[order[40 : 44 + more_tests], order[-28:-20]]
    return {"train": (images[train], labels[train]), "test": (images[test], labels[test])}


def create_sites(count=3, tamper=None, prefix="site", **settings):
    more_tests = 20 * settings.get("allow_plain", False)  # a site by itself reports on no fewer than 32
    handlers = {
        name: make_site_handler(
            make_site_data(name, more_tests),
            f"{prefix}-{name}",
            near_copies=False,
            precision="float32",
            **settings,
        )
        for name in NAMES[:count]
    }
    return InProcessTransport(handlers, *filter(None, [tamper]))


def get_round_updates(transport, round_number):
    """Each site's last request and reply of that round."""
    return {
        site: (request, reply)
        for site, request, reply in transport.transcript
        if request.kind == "train" and request.body["round"] == round_number and reply.payload.tensors
    }


def repeat_request(transport, site, request, weights=None, **changes):
    requested = REQUESTS[request.kind](**request.body | changes)
    return transport.handlers[site].handle_request(requested, weights or request.payload.tensors)


def test_class_distribution_is_readable_only_from_unmasked_gradient():
    plain, secure = create_sites(prefix="plain", allow_plain=True), create_sites()
    deploy(plain, "plain", secure_sum=False, **PLAIN, margin=0)  # a plain site has margins of its own
    deploy(secure, **PLAIN)
    fractions = {name: np.bincount(make_site_data(name)["train"][1], minlength=3) / 60 for name in NAMES[:3]}

    def reading(masked, request, weight):  # the last layer starts at zero, and its bias comes last
        return 1 / 3 - masked.words[-3:].view(np.int32) * 2.0 ** request.body["exponents"][-1] / weight

    for name, (_, reply) in get_round_updates(plain, 1).items():
        assert 1 / 3 - reply.payload.tensors["parameters"][-3:].numpy() == pytest.approx(
            fractions[name], abs=1e-4
        )
    received = get_round_updates(secure, 1)
    for name, (request, reply) in received.items():
        assert np.abs(reading(read_summand(reply), request, 1 / 3) - fractions[name]).max() > 0.02
    everybody = add_summands(read_summand(reply) for _, reply in received.values())
    assert reading(everybody, request, 1) == pytest.approx(np.mean([*fractions.values()], 0), abs=0.02)


def test_only_masked_values_follow_hello_and_sum_to_pooled_metrics():
    transport = create_sites(5)
    run = deploy(transport, **PLAIN | {"epsilon": 0.1, "aggregator": "scaffold", "eval_every": 1})
    said = {
        key for _, request, reply in transport.transcript if request.kind != "hello" for key in reply.body
    }
    assert said == {"gan_verdict", "declined", "has_summand", "least_sites", "shares_metrics", "images"}
    sent = [read_summand(reply) for _, _, reply in transport.transcript if reply.payload.tensors]
    assert min(tally for part in sent for tally in part.wide_words) > 2**140  # a plain one is under 2 ** 110
    pooled = tuple(
        map(np.concatenate, zip(*(make_site_data(name)["test"] for name in NAMES[:5]), strict=True))
    )
    expected = fedtemper.evaluate(run, data=pooled, attacks="fgsm", near_copies=False, progress=False)
    for key in ("natural", "balanced", "samples"):
        assert run.result[key] == expected[key]
    assert [row["sensitivity"] for row in run.result["per_class"]] == [
        row["sensitivity"] for row in expected["per_class"]
    ]
    assert all(row["natural"]["value"] is None for row in run.result["per_client"])


def test_site_rejects_unmasked_requests_and_small_groups():
    with pytest.raises(RequestRejectedError, match="--allow-plain"):
        deploy(create_sites(prefix="plain"), "plain", secure_sum=False, **PLAIN)
    with pytest.raises(RequestRejectedError, match="--allow-plain"):
        deploy(create_sites(1, prefix="lone"), "lone", **PLAIN)
    with pytest.raises(UsageError, match="--least-sites"):
        deploy(create_sites(prefix="few"), "few", participation=0.7, **PLAIN)
    transport = create_sites()
    deploy(transport, **PLAIN)
    request, _ = get_round_updates(transport, 3)["east"]
    with pytest.raises(RequestRejectedError, match="--allow-plain"):
        repeat_request(transport, "east", request, form="plain")
    with pytest.raises(RequestRejectedError, match="--allow-plain"):
        transport.handlers["east"].handle_request(
            Assess(agreement=request.body["agreement"]), request.payload.tensors
        )
    with pytest.raises(RequestRejectedError, match="--least-sites 2"):
        repeat_request(transport, "east", request, group=["east", "north"])
    with pytest.raises(RequestRejectedError, match="does not fit the roster"):
        repeat_request(transport, "east", request, group=["east", "north", "north"])
    agreement = request.body["agreement"]
    with pytest.raises(RequestRejectedError, match="began with another"):
        repeat_request(
            transport, "east", request, agreement=agreement | {"members": agreement["members"][:2]}
        )


def test_repeated_round_returns_same_bytes_or_is_declined():
    transport = create_sites(4)
    deploy(transport, **PLAIN)
    (request, first), restarted = get_round_updates(transport, 3)["east"], create_sites(4)
    assert repeat_request(restarted, "east", request).payload.packed == first.payload.packed
    other_weights = {"parameters": request.payload.tensors["parameters"] * 2}
    for changes in (
        {"group": list(NAMES[:3])},
        {"weights": other_weights},
        {"round": 2},
        {"attack_steps": 1},
    ):
        reply = repeat_request(restarted, "east", request, **changes)
        assert (reply.body["declined"], reply.payload.tensors) == ("already answered", {})


class Stop(Exception):
    pass


def stop_after_round_two(site, request, reply):
    if isinstance(request, Train) and request.round == 2 and site == "south":
        raise Stop
    return reply


@pytest.mark.parametrize("cheat", ["nothing", "weights", "spec"])
def test_sum_is_unreadable_if_one_site_is_sent_other_weights_or_settings(cheat):
    transport = create_sites(tamper=stop_after_round_two)
    with pytest.raises(Stop):
        deploy(transport, **PLAIN)
    assert {message.body["reason"] for _, message, _ in transport.transcript[-3:]} == {"paused"}
    replies = []
    for site, (request, _) in get_round_updates(transport, 2).items():
        weights, agreement = dict(request.payload.tensors), request.body["agreement"]
        if (site, cheat) == ("east", "weights"):
            weights["parameters"] = weights["parameters"] * 0
        if (site, cheat) == ("east", "spec"):
            agreement["spec"]["client"]["weight_decay"] = 1
            with pytest.raises(RequestRejectedError, match="changed this run's settings"):
                repeat_request(transport, site, request, round=3, agreement=agreement)
            next(Path("site-east").glob("state/*/agreement.json")).unlink()  # leaves the masks as the defense
        replies.append(repeat_request(transport, site, request, weights, round=3, agreement=agreement))
    if cheat == "nothing":
        assert add_summands(map(read_summand, replies)).decode_numbers(3)[0] == 3
    else:
        with pytest.raises(MaskMismatchError):
            add_summands(map(read_summand, replies)).decode_numbers(3)


def test_swapped_key_stops_sites_that_pin_roster():
    deploy(first := create_sites(), **PLAIN)
    pin = compute_fingerprint(Train(**get_round_updates(first, 1)["east"][0].body).agreement.roster)
    assert deploy(create_sites(prefix="again", roster=pin.upper()), "again", **PLAIN).is_finished
    swapped = create_sites(prefix="swapped", roster=pin)
    swapped.handlers["south"] = make_site_handler(
        make_site_data("south"), "fake-south", identity="the coordinator's"
    )
    with pytest.raises(RequestRejectedError, match="not the one in --roster"):
        deploy(swapped, "swapped", **PLAIN)
    assert not any(reply.payload.tensors for _, _, reply in swapped.transcript)
    with pytest.raises(RequestRejectedError, match=f"--roster {pin}"):
        deploy(create_sites(prefix="shown", roster="show"), "shown", **PLAIN)


def test_late_message_does_not_reveal_its_update(monkeypatch):
    def hold_back(site, request, reply):
        is_late = site == "west" and isinstance(request, Train) and request.round == 3 and request.exponents
        return None if is_late else reply

    monkeypatch.setattr("fedtemper.deploy.coordinator.serve.NOTICE_TIMEOUT_SECONDS", 0.01)
    # Without the dither, so that the sums can be compared with plain updates.
    monkeypatch.setattr("fedtemper.federation.concealment._MAX_RELATIVE_DITHER", 0)
    transport, plain = create_sites(4, hold_back), create_sites(4, prefix="plain", allow_plain=True)
    run = deploy(transport, policy=IMPATIENT, **PLAIN | {"rounds": 4, "margin": 0})
    deploy(plain, "plain", secure_sum=False, **PLAIN | {"rounds": 4, "margin": 0})
    assert [line["images"] for line in run.metrics()] == [240, 240, 0, 180]

    def bias_in_the_sum(round_number):
        requests, replies = zip(*get_round_updates(transport, round_number).values(), strict=True)
        return (
            add_summands(map(read_summand, replies)).words[-3:].view(np.int32)
            * 2.0 ** requests[0].body["exponents"][-1]
        )

    local = {
        site: reply.payload.tensors["parameters"][-3:].numpy() / 4
        for site, (_, reply) in get_round_updates(plain, 3).items()
    }
    assert bias_in_the_sum(3) == pytest.approx(sum(local.values()), abs=1e-4)
    assert np.abs(bias_in_the_sum(3) - bias_in_the_sum(4) - local["west"]).max() > 2e-4


def test_site_whose_update_is_not_finite_is_left_out(monkeypatch):
    def spoilt(client, trainer, broadcast, plan, state, update=Client.update):
        reply, state = update(client, trainer, broadcast, plan, state)
        return replace(reply, update={"parameters": reply.update["parameters"] / (plan.client != 1)}), state

    monkeypatch.setattr(Client, "update", spoilt)
    assert [line["images"] for line in deploy(create_sites(4), **PLAIN).metrics()] == [0, 180, 180]
    with pytest.raises(FedtemperError, match="without north, the sum has fewer sites"):
        deploy(create_sites(prefix="three"), "three", **PLAIN)


def test_corrupt_summand_fails_round_and_leaves_weights():
    def garble(site, request, reply):
        if site == "east" and reply.payload.tensors:
            reply.payload.tensors["tallies"][0] ^= 1
        return reply

    with pytest.raises(FedtemperError, match="failed in 4 consecutive rounds"):
        deploy(create_sites(tamper=garble), **PLAIN | {"rounds": 9})
    assert not any(line["images"] for line in fedtemper.Run("run").metrics())


def evaluate(run, transport):
    return evaluate_at_sites(
        run, AttackSettings(attacks="fgsm"), UserCode(), RequestDispatcher(transport, SILENT), WaitPolicy()
    )


def test_later_evaluation_does_not_reveal_new_site_by_subtraction():
    run = deploy(create_sites(), **PLAIN)
    assert evaluate(run, create_sites())["natural"] == run.result["natural"]
    one_more = evaluate(run, create_sites(4))
    assert (one_more["samples"]["natural"], "leave out west" in one_more["warnings"]["sites"]) == (36, True)
    assert evaluate(run, create_sites(6))["samples"]["natural"] == 72
    assert evaluate(run, create_sites(5))["samples"]["natural"] == 36

    willing = create_sites()
    willing.handlers["cape"] = make_site_handler(
        make_site_data("cape")["train"], "site-cape", share_figures=True, near_copies=False
    )
    result = evaluate(run, willing)
    assert (result["samples"]["natural"], result["per_client"][0]["natural"]["samples"]) == (96, 60)
    assert "These metrics leave out west" in fedtemper.write_report(run).read_text()


def test_site_and_unfinished_run_have_reports():
    with pytest.raises(Stop):
        deploy(create_sites(tamper=stop_after_round_two), **PLAIN)
    assert "it has done 1 of 3 rounds" in fedtemper.write_report("run").read_text()
    deploy(create_sites(), **PLAIN)
    assert "on the data of east" in fedtemper.write_report(Path("site-east")).read_text()
    assert fedtemper.Run("site-east").result["samples"]["natural"] == 12


def test_counts_in_sum_are_whole_numbers_from_one_sampling_rate():
    transport = create_sites()
    run = deploy(transport, **PLAIN | {"epsilon": 0.1, "samples": 18})
    replies = [reply for _, request, reply in transport.transcript if request.kind == "assess"]
    numbers = add_summands(read_summand(reply) for reply in replies if reply.payload.tensors).decode_numbers(
        3
    )
    assert all(index == round(index) for index in numbers[:50])
    assert run.result["samples"] == {"natural": 36, "robust": 18}


def test_site_rejects_dominant_weight_and_second_run():
    deploy(transport := create_sites(), **PLAIN)
    request, _ = get_round_updates(transport, 3)["east"]
    agreement = request.body["agreement"]
    with pytest.raises(RequestRejectedError, match="another run"):
        repeat_request(transport, "east", request, agreement=agreement | {"run_key": "1" * 32})
    agreement["members"][0]["synthetic_images"] = 6000
    with pytest.raises(RequestRejectedError, match="dominate"):
        repeat_request(transport, "east", request, agreement=agreement)


def test_scaffold_variate_is_site_mean_after_failed_round():
    def garble(site, request, reply):
        if site == "east" and isinstance(request, Train) and request.round == 2:
            reply.payload.tensors["tallies"][0] ^= 1
        return reply

    run = deploy(create_sites(tamper=garble), **PLAIN | {"aggregator": "scaffold"})
    assert [line["loss"] is None for line in run.metrics()] == [False, True, True]
    retained = [read_tensors(path)[0]["variate"] for path in Path().glob("site-*/state/*/3.safetensors")]
    torch.testing.assert_close(read_tensors(run.checkpoint_file)[0]["broadcast/variate"], sum(retained) / 3)


def test_model_is_distributed_despite_revocation_in_last_sum():
    def revoke(site, request, reply):
        if site == "west" and isinstance(request, Assess) and request.form == "masked":
            del transport.handlers["west"]
            return None
        return reply

    with pytest.raises(FedtemperError, match="no metrics"):
        deploy(transport := create_sites(4, revoke), **PLAIN)
    assert fedtemper.load_model("site-east").classes == ("0", "1", "2")
