"""The default recipe's average round on 50,000 colour images at 32x32, dealt to more and more clients."""

from common import peak_memory, random_images, round_seconds


def _round(clients):
    elapsed, images = round_seconds(random_images(50_000), clients=clients, rounds=3)
    return elapsed, f"{images:,} images, {peak_memory()}"


def five():
    return _round(5)


def hundred():
    return _round(100)


def thousand():
    return _round(1000)
