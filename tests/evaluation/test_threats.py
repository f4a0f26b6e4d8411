"""The triage attack, L2 and certificates, on linear models, whose true robustness is known."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import QUICK, make_linear_model, make_random_image
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import fedtemper
from fedtemper import UsageError
from fedtemper.attacks import search
from fedtemper.attacks.threat import BALLS, ThreatModel
from fedtemper.cli import main
from fedtemper.evaluation import certification
from fedtemper.evaluation.certification import CertificationSpec, certify_image, compute_lower_bound
from fedtemper.methods import Method
from fedtemper.seeding import create_generator

IMAGES = torch.from_numpy(make_random_image(0, (200, 1, 8, 8)) // 2 + 64) / 255  # so that [0, 1] cuts no ball


def make_centered_model(classes):
    model = make_linear_model(classes).requires_grad_(False)
    model[1].bias -= model(IMAGES).mean(0)
    return model, model(IMAGES).argmax(1)


def compute_boundary_distances(model, labels, norm):
    weights, logits = model[1].weight, model(IMAGES)
    slopes = (weights[labels, None] - weights).norm(1 if norm == "linf" else 2, dim=2)
    return ((logits.gather(1, labels[:, None]) - logits) / slopes).nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize("classes", [2, 10, 30])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_triage_finds_exact_robust_accuracy(norm, classes):
    model, labels = make_centered_model(classes)
    distances = compute_boundary_distances(model, labels, norm).sort().values
    epsilon = float(distances[119:121].mean())
    options = {"split": "all", "attacks": "triage", "norm": norm, "epsilon": epsilon, "progress": False}
    result = fedtemper.evaluate(model, data=(IMAGES, labels), **options)
    assert (result["robust"]["triage"], result["norm"]) == (80 / 200, norm)


def test_l2_attacks_and_autoattack_come_near_exact_figure_from_above():
    model, labels = make_centered_model(2)
    epsilon = float(compute_boundary_distances(model, labels, "l2").sort().values[189:191].mean())
    options = {"split": "all", "attacks": "fgsm,bim,pgd,cw,apgd", "norm": "l2", "progress": False}
    robust = fedtemper.evaluate(model, data=(IMAGES, labels), epsilon=epsilon, **options)["robust"]
    assert all(10 / 200 <= value <= 12 / 200 for value in robust.values()), robust


@given(st.sampled_from(["linf", "l2"]), st.floats(0.001, 0.5), st.integers(0, 99))
def test_every_attack_stays_in_ball(norm, epsilon, seed):
    model, threat, rng = make_linear_model(), ThreatModel(epsilon, norm), create_generator(seed)
    images, labels = torch.rand(5, 1, 8, 8, generator=rng).round(decimals=1), torch.zeros(5).long()
    climbed = search.run_targeted_pgd(model, images, labels, labels + 1, threat, 3, rng)
    searched = search.search_patches(model, images, labels, climbed, threat, 20, rng)
    assert threat.is_within(images, climbed).all() and threat.is_within(images, searched).all()
    assert not threat.is_within(images, images + 1.01 * epsilon).any()
    assert (BALLS[norm].compute_norm(BALLS[norm].sample_noise(images, rng)) <= 1 + 1e-6).all()


def test_training_in_l2_gives_robustness_in_l2():
    options = QUICK | {"rounds": 25, "norm": "l2", "samples": 200, "attacks": "pgd"}
    robust, plain = fedtemper.train(**options), fedtemper.train(**options, method="plain")
    assert (robust.result["norm"], robust.result["epsilon"]) == ("l2", 0.5)
    assert robust.result["robust"]["worst"] > plain.result["robust"]["worst"] + 0.05
    assert "0.5 in the L2 norm" in fedtemper.write_report(robust).read_text()
    assert fedtemper.evaluate(robust, norm="linf", attacks="fgsm", samples=5)["epsilon"] == 0.1
    assert fedtemper.evaluate(robust, epsilon=1.5, attacks="fgsm", samples=5)["norm"] == "l2"


def test_method_that_leaves_ball_is_rejected():
    class Signs(Method):
        def attack(self, model, batch):
            return (batch.images + batch.epsilon * batch.noise.sign()).clamp(0, 1)

    assert fedtemper.train(**QUICK, method=Signs).is_finished
    with pytest.raises(UsageError, match="leaves the l2 ball"):
        fedtemper.train(**QUICK, method=Signs, norm="l2")


@pytest.mark.parametrize(("votes", "draws"), [(0, 10), (70, 100), (1000, 1000)])
def test_lower_bound_matches_clopper_pearson(votes, draws):
    expected = binomtest(votes, draws, alternative="greater").proportion_ci(0.999, "exact").low
    assert compute_lower_bound(votes, draws, 0.001) == pytest.approx(expected)


def test_certified_radius_never_exceeds_true_radius():
    model, labels = make_centered_model(2)
    truth = compute_boundary_distances(model, labels, "l2")
    spec = CertificationSpec(0.1, (0, 0.1, 0.2), 10_000, 0.001, 0)
    rows = [
        certify_image(model, IMAGES[n], int(labels[n]), spec, create_generator(n), 4096) for n in range(200)
    ]
    predictions, radii, draws = torch.tensor(rows).T
    assert (radii <= truth).all()
    assert ((predictions == labels) | (predictions == certification.ABSTAINS)).all()
    assert (radii >= 0.1)[truth > 0.11].all()
    assert draws.mean() < 4000


def test_smoothed_run_is_certified_and_resumes_after_stop(monkeypatch, capsys):
    run = fedtemper.train(**QUICK | {"rounds": 25}, method="smoothing", out="run")
    calls, real = [], certification.certify_image

    def stop_once(*arguments):
        calls.append(1)
        if len(calls) == 33:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(certification, "certify_image", stop_once)
    command = ["certify", "run", "--samples", "40", "--draws", "500"]
    assert (main(command), main(command), len(calls)) == (130, 0, 41)
    assert "Certified accuracy" in capsys.readouterr().out
    at = {row["radius"]: row["value"] for row in fedtemper.certify(run, samples=40, draws=500)["certified"]}
    assert at[0] > 0.85 and at[0] >= at[0.25] > 0.5 and at[0.75] == 0
    assert Path("run/certified.json").exists()


@pytest.mark.parametrize("setting", ['fp32_precision = "tf32"', "allow_tf32 = True"])
def test_tf32_setting_of_caller_is_ignored_and_restored(setting):
    script = f"""
import fedtemper, torch
matmul, seen = torch.backends.cuda.matmul, []
matmul.{setting}
torch.backends.cudnn.conv.fp32_precision = "ieee"
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
model.register_forward_hook(lambda *_: seen.append(matmul.fp32_precision))
fedtemper.train(model=model, rounds=1, samples=5, attacks="fgsm", progress=False)
assert seen[-1] == "ieee" and matmul.{setting.replace("=", "==")}
"""
    subprocess.run([sys.executable, "-c", script], check=True)
