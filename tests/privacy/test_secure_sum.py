"""Both sides of secure aggregation in one process, with no model and no network."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from helpers import make_counts
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from fedtemper.evaluation.vector import CountsLayout
from fedtemper.federation.aggregation.fixed_point import FixedPointEncoding
from fedtemper.federation.aggregation.secure import SecureAggregation
from fedtemper.federation.messages import ClientSize, ClientUpdate, RoundPlan, TrainMetrics
from fedtemper.metrics.counts import sum_counts
from fedtemper.metrics.state import MetricState
from fedtemper.privacy.masks import Masker
from fedtemper.privacy.response_cache import AlreadyAnsweredError, RequestKey, ResponseCache
from fedtemper.privacy.roster import RunKeys, compute_fingerprint, load_or_create_key
from fedtemper.privacy.summand import MaskMismatchError, Summand, add_summands

LAYERS = [500, 3, 1500]


def make_keys(name, run="run", identity=None):
    return RunKeys(name, run, identity or Ed25519PrivateKey.generate(), X25519PrivateKey.generate())


def make_maskers(count):
    keys = [make_keys(f"site {index}") for index in range(count)]
    roster = {local.name: local.sign_exchange_key() for local in keys}
    return [Masker(local.name, local.derive_shared_secrets(roster)) for local in keys]


class MaskingEngine:
    def __init__(self, maskers):
        self.maskers, self.sizes, self.asked = maskers, [ClientSize(1)] * len(maskers), 0

    def compute_mean(self, updates, state):
        self.updates, fraction = updates, 1 / len(updates)
        plans = [RoundPlan(1, client, fraction, population_weight=fraction) for client in range(len(updates))]
        return SecureAggregation(LAYERS).aggregate_updates(self, {"parameters": updates[0]}, plans, state)

    def begin_sum(self, broadcast, plans, encoding):
        def ask(exponents):
            self.asked += 1
            group = [masker.name for masker in self.maskers]
            replies = (ClientUpdate({"parameters": update}, TrainMetrics(7, 0.5)) for update in self.updates)
            parts = (encoding.encode(reply, plans[0].population_weight, exponents) for reply in replies)
            masked = map(lambda masker, part: masker.mask(part, group, str(self.asked)), self.maskers, parts)
            return add_summands(masked), len(group)

        return ask


def make_updates(sites, magnitudes, seed=0):
    """Heavy-tailed, as gradients are."""
    scale = np.repeat(10.0 ** np.array(magnitudes), LAYERS)
    return torch.from_numpy(np.random.default_rng(seed).standard_t(3, (sites, sum(LAYERS))) * scale).float()


def assert_layers_match_mean(reply, updates):
    layers = zip(
        reply.update["parameters"].split(LAYERS), updates.double().mean(0).split(LAYERS), strict=True
    )
    assert all((actual - true).norm() <= 1e-3 * true.norm() for actual, true in layers)


THREE = make_maskers(3)
MAGNITUDES = st.lists(st.integers(-20, 12), min_size=3, max_size=3)


@given(MAGNITUDES, MAGNITUDES, st.integers(0, 99))
def test_fixed_point_sum_is_accurate_when_magnitudes_change(first, second, seed):
    engine, state = MaskingEngine(THREE), {}
    for magnitudes in (first, second):
        reply, state = engine.compute_mean(updates := make_updates(3, magnitudes, seed), state)
        assert_layers_match_mean(reply, updates)
    assert reply.metrics == TrainMetrics(21, 1.5)


def test_hundred_sites_need_one_exchange_per_round():
    engine = MaskingEngine(make_maskers(100))
    _, state = engine.compute_mean(make_updates(100, [0, -6, 3]), {})
    reply, _ = engine.compute_mean(updates := make_updates(100, [0.5, -6, 2], seed=1), state)
    assert_layers_match_mean(reply, updates)
    assert engine.asked == 3


@pytest.mark.parametrize("exponent", [-40, -20, 0])
def test_summed_encodings_depend_only_on_summed_update_even_if_part_overflows(exponent):
    encoding = FixedPointEncoding({"parameters": torch.zeros(sum(LAYERS))}, LAYERS)
    first, second, shift = make_updates(3, [2, 2, 2]).round()

    def encode_sum(*updates):
        replies = (ClientUpdate({"parameters": update}, TrainMetrics(1)) for update in updates)
        return add_summands(encoding.encode(reply, 1, [exponent] * 3) for reply in replies)

    original, shifted = encode_sum(first, second), encode_sum(first + shift, second - shift)
    assert np.array_equal(original.words, shifted.words)
    assert original.decode_numbers(2) == shifted.decode_numbers(2)


def test_masked_zeros_look_uniform_and_so_does_sum_that_lacks_site():
    group, zeros = [masker.name for masker in THREE], Summand.from_numbers([0], np.zeros(100_000, np.uint32))
    masked = [masker.mask(zeros, group, "question") for masker in THREE]
    for words in (masked[0].words, add_summands(masked[:2]).words):
        assert chisquare(np.bincount(words.view(np.uint8))).pvalue > 1e-9
    assert not add_summands(masked).words.any()
    with pytest.raises(MaskMismatchError):
        add_summands(masked[:2]).decode_numbers(2)


def test_swapped_replayed_or_doubled_key_is_detected():
    north, south, impostor = make_keys("north"), make_keys("south"), make_keys("south")
    roster = {"north": north.sign_exchange_key(), "south": south.sign_exchange_key()}
    forgeries = [
        {
            "south": south.sign_exchange_key().model_copy(
                update={"exchange": impostor.sign_exchange_key().exchange}
            )
        },
        {"south": make_keys("south", "another run", south.identity).sign_exchange_key()},
        {"north": make_keys("north").sign_exchange_key()},
        {"east": make_keys("east", identity=south.identity).sign_exchange_key()},
    ]
    for forgery in forgeries:
        with pytest.raises(ValueError, match="key"):
            north.derive_shared_secrets(roster | forgery)
    assert compute_fingerprint(roster | {"south": impostor.sign_exchange_key()}) != compute_fingerprint(
        roster
    )
    assert compute_fingerprint(
        roster | {"south": make_keys("south", "later", south.identity).sign_exchange_key()}
    ) == compute_fingerprint(roster)


def test_identity_is_owner_only_and_survives_windows_line_ends():
    path = Path("north.identity")
    key = load_or_create_key(path, Ed25519PrivateKey.generate).private_bytes_raw()
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text(path.read_text(), newline="\r\n")
    assert load_or_create_key(path, Ed25519PrivateKey.generate).private_bytes_raw() == key


def test_response_cache_repeats_bytes_and_rejects_conflicts():
    def answer(question):  # a new ledger each time, as after a restart
        return (
            ResponseCache(Path("ledger"))
            .get_or_create(question, lambda _: {"words": torch.rand(9)})["words"]
            .tolist()
        )

    question = RequestKey("update", 5, ["a", "b", "c"], "weights", "terms", [1])
    assert answer(question) == answer(question)
    for change in (
        {"group": ["a", "b"]},
        {"weights": "other"},
        {"terms": "other"},
        {"own_state": 1},
        {"round": 4},
    ):
        with pytest.raises(AlreadyAnsweredError):
            answer(replace(question, **change))
    assert answer(replace(question, exponents=[2])) != answer(replace(question, exponents=[3]))
    with pytest.raises(AlreadyAnsweredError):
        answer(replace(question, exponents=[4]))
    answer(replace(question, round=6))
    assert len(list(Path("ledger").glob("*.safetensors"))) == 1


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1), min_size=1, max_size=4)
)
def test_serialized_counts_add_like_counts(sites):
    parts = [
        replace(make_counts(*torch.tensor(site).T, classes=3), details=None, tables=MetricState())
        for site in sites
    ]
    layout = CountsLayout(3, ("worst",), 0)
    summed = add_summands(Summand.from_numbers(layout.to_numbers(part)) for part in parts).decode_numbers(
        len(parts)
    )
    assert len(summed) == len(layout)
    actual, expected = layout.from_numbers(summed), sum_counts(parts)
    assert actual.loss == pytest.approx(expected.loss)
    assert replace(actual, loss=0) == replace(expected, loss=0)
