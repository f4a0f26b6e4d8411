"""One site's masked upload of 2 million values, among ten sites. The remark is its size."""

import os

import numpy as np
import torch
from common import seconds
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedtemper.deploy.flower import configure_flower
from fedtemper.deploy.protocol import TensorPayload
from fedtemper.federation.aggregation.fixed_point import FixedPointEncoding
from fedtemper.federation.messages import ClientUpdate, TrainMetrics
from fedtemper.privacy.masks import Masker
from fedtemper.privacy.roster import RunKeys

SITES, LAYERS = 10, [100_000] * 20
UPDATE = torch.randn(sum(LAYERS)) / 100


def _timed(upload):
    size = upload()
    return min(seconds(upload) for _ in range(5)), f"{size / UPDATE.nbytes:.4f} times float32"


def fedtemper():
    keys = [
        RunKeys(str(n), "run", Ed25519PrivateKey.generate(), X25519PrivateKey.generate())
        for n in range(SITES)
    ]
    roster = {local.name: local.sign_exchange_key() for local in keys}
    masker, encoding = (
        Masker("0", keys[0].derive_shared_secrets(roster)),
        FixedPointEncoding({"parameters": UPDATE}, LAYERS),
    )

    def upload():
        summand = encoding.encode(
            ClientUpdate({"parameters": UPDATE}, TrainMetrics(1)), 0.1, [-30] * len(LAYERS)
        )
        return len(TensorPayload(masker.mask(summand, list(roster), "question").to_tensors()).packed)

    return _timed(upload)


def flower():
    """The arithmetic of SecAgg+'s masking stage at its defaults, without its key agreement and decryption."""
    with configure_flower():
        from flwr.common import ndarray_to_bytes
        from flwr.common.secure_aggregation import ndarrays_arithmetic as arithmetic
        from flwr.common.secure_aggregation.quantization import quantize
        from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen

    layers, seeds = np.split(UPDATE.numpy(), len(LAYERS)), [os.urandom(32) for _ in range(SITES)]

    def upload():
        masked = quantize(arithmetic.parameters_multiply(layers, 0.1), 8.0, 2**22)
        for seed in seeds:  # its own mask, and one for each peer
            mask = pseudo_rand_gen(seed, 2**32, [layer.shape for layer in layers])
            masked = arithmetic.parameters_addition(masked, mask)
        return sum(len(ndarray_to_bytes(layer)) for layer in arithmetic.parameters_mod(masked, 2**32))

    return _timed(upload)
