"""FGSM, BIM-20, PGD-20 and CW-20 on one robustly trained model. The remark is each one's accuracy.

FEDTEMPER_BENCH_RUN names the run to attack; by default a digits model is trained, at 32x32 in colour.
"""

import os

import torch
from common import DEVICE, WORK, seconds, without_unused_imports

import fedtemper as library
from fedtemper.attacks.objectives import logit_margin
from fedtemper.attacks.standard import STANDARD_ATTACKS
from fedtemper.attacks.threat import ThreatModel
from fedtemper.data.loading import load_dataset
from fedtemper.evaluation.evaluate import sample_stratified
from fedtemper.evaluation.evaluator import Evaluator
from fedtemper.models.profile import profile_model
from fedtemper.tasks import MULTICLASS

IMAGES, BATCH = 200, 100


def subject(images=IMAGES):
    run = library.Run(os.environ.get("FEDTEMPER_BENCH_RUN", WORK / "digits"))
    if not run.is_finished:
        options = {"model": "tempernet-small", "image_size": 32, "channels": 3, "epsilon": 0.15, "rounds": 20}
        library.train(out=run, progress=False, **options)
    test = load_dataset(run.settings).test
    return (
        library.load_model(run).to(DEVICE),
        test.take(sample_stratified(test, images, 0)),
        run.settings.epsilon,
    )


def timed(attack_all, images):
    attack_all(images.take(torch.arange(4)))
    masks = []
    elapsed = seconds(lambda: masks.extend(attack_all(images)))
    return len(images) / elapsed, " / ".join(f"{mask.float().mean():.1%}" for mask in masks)


def fedtemper():
    model, images, epsilon = subject()
    with Evaluator(
        model, profile_model(model, model.format, len(model.classes)), model.format, torch.device(DEVICE)
    ) as evaluator:

        def attack_all(images):
            correct = MULTICLASS.is_correct(evaluator.compute_logits(images), images.labels)
            return [
                evaluator.compute_robust_mask(attack, images, correct, ThreatModel(epsilon), 0)
                for attack in STANDARD_ATTACKS.values()
            ]

        return timed(attack_all, images)


def with_peer(make_attacks):
    """Called as its manual shows, on batches of all the images."""
    model, images, epsilon = subject()
    attacks = make_attacks(model.requires_grad_(False), epsilon)

    def attack_all(images):
        pixels, labels = images.get_pixels().contiguous().to(DEVICE), images.labels.to(DEVICE)
        correct = model(pixels).argmax(1) == labels
        masks = [correct.clone() for _ in attacks]
        for attack, mask in zip(attacks, masks, strict=True):
            for index in torch.arange(len(labels)).split(BATCH):
                mask[index] &= model(attack(pixels[index], labels[index])).argmax(1) == labels[index]
        return masks

    return timed(attack_all, images)


def foolbox():
    import eagerpy
    import foolbox as peer

    class MarginPgd(peer.attacks.LinfPGD):
        def get_loss_fn(self, model, labels):
            return lambda inputs: eagerpy.astensor(logit_margin(model(inputs).raw, labels.raw).sum())

    def make_attacks(model, epsilon):
        wrapped, iterated = peer.PyTorchModel(model, (0, 1), DEVICE), {"rel_stepsize": 0.25, "steps": 20}
        categories = (peer.attacks.LinfBasicIterativeAttack, peer.attacks.LinfPGD, MarginPgd)
        attacks = [peer.attacks.FGSM(), *(category(**iterated) for category in categories)]
        return [lambda x, y, attack=attack: attack.run(wrapped, x, y, epsilon=epsilon) for attack in attacks]

    return with_peer(make_attacks)


def torchattacks():
    without_unused_imports()
    import torchattacks as peer

    def make_attacks(model, epsilon):
        iterated = {"eps": epsilon, "alpha": epsilon / 4, "steps": 20}
        margin = peer.UPGD(model, **iterated, random_start=True, loss="margin", decay=0)
        return [peer.FGSM(model, epsilon), peer.BIM(model, **iterated), peer.PGD(model, **iterated), margin]

    return with_peer(make_attacks)
