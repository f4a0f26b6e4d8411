"""A file that cannot be looked at is not a missing one."""

import errno
import os
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from helpers import QUICK, make_linear_model

import fedtemper
from fedtemper.privacy.accounting import SampledGaussian
from fedtemper.privacy.budget import PrivacyBudget
from fedtemper.privacy.roster import load_or_create_key


@pytest.fixture
def assert_survives(monkeypatch):
    """That `work` stops at a fault in looking at a file, and leaves the file as it was."""

    def check(path, work):
        before, stat = path.read_bytes(), os.stat

        def fail_stat(requested, **options):
            if str(requested).endswith(path.name):
                raise OSError(errno.EIO, "Input/output error")
            return stat(requested, **options)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
            patch.setattr(os, "stat", fail_stat)
            work()
        assert path.read_bytes() == before

    return check


def test_spent_privacy_is_not_forgotten(assert_survives):
    budget, planned = PrivacyBudget(Path("budget.json"), None), SampledGaussian(0.1, 1.0, 5)
    budget.spend_round("first", planned)
    assert_survives(budget.path, lambda: budget.spend_round("second", planned))


def test_key_is_not_replaced(assert_survives):
    path = Path("site.key")
    load_or_create_key(path, Ed25519PrivateKey.generate)
    assert_survives(path, lambda: load_or_create_key(path, Ed25519PrivateKey.generate))


def test_run_does_not_restart_after_io_error(assert_survives):
    run = fedtemper.train(**QUICK | {"model": make_linear_model}, on_round=lambda _: True)
    assert_survives(
        run.checkpoint_file, lambda: fedtemper.resume(run, model=make_linear_model, progress=False)
    )


def test_source_does_not_call_path_exists():
    sources = Path(fedtemper.__file__).parent.rglob("*.py")
    assert [path for path in sources if ".exists()" in path.read_text()] == []
