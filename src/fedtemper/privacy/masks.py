"""Pairwise masks for secure aggregation. One site of a pair adds the mask, and the other subtracts it."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedtemper.privacy.summand import WIDE_WORD_BYTES, Summand, add_wide_words, unpack_wide_words

_WORDS_PER_PASS = 2**15  # so that every peer's mask is added while these are in the CPU's cache
_AES_BLOCK_WORDS = 4


@dataclass(frozen=True)
class Masker:
    """One site's side of a secure sum.

    Attributes:
        name: The site's.
        secrets: What it shares with each other site, by name.
    """

    name: str
    secrets: Mapping[str, bytes] = field(repr=False)

    def mask(self, summand: Summand, group: Collection[str], request_key: str) -> Summand:
        """Return `summand` plus a mask for each peer in `group`.

        All sites must use the same `request_key`.

        Two different summands under one request key give away their difference: see `ResponseCache`.
        """
        context = hashlib.sha256(json.dumps([request_key, sorted(group)]).encode()).digest()
        streams = [
            (1 if self.name < peer else -1, create_key_stream(self.secrets[peer], context))
            for peer in group
            if peer != self.name
        ]
        words, wide_words = summand.words.copy(), summand.wide_words
        for sign, stream in streams:
            wide_words = add_wide_words(
                wide_words, unpack_wide_words(stream.update(bytes(WIDE_WORD_BYTES * len(wide_words)))), sign
            )
        zeros = memoryview(bytes(4 * _WORDS_PER_PASS))
        mask = np.empty(_WORDS_PER_PASS + _AES_BLOCK_WORDS, "<u4")
        mask_bytes = mask.data.cast("B")
        for start in range(0, len(words), _WORDS_PER_PASS):
            chunk = words[start : start + _WORDS_PER_PASS]
            for sign, stream in streams:
                stream.update_into(zeros[: chunk.nbytes], mask_bytes)
                (np.add if sign > 0 else np.subtract)(chunk, mask[: len(chunk)], out=chunk)
        return Summand(words, wide_words)


def derive_key(secret: bytes, purpose: bytes) -> bytes:
    """Return a 32-byte HKDF-SHA-256 key from `secret` for `purpose`."""
    return HKDF(hashes.SHA256(), 32, salt=None, info=b"fedtemper " + purpose).derive(secret)


def create_key_stream(secret: bytes, context: bytes) -> CipherContext:
    """Return an AES-256-CTR stream. Each `context` gets its own key, so the counter can start at zero."""
    return Cipher(algorithms.AES(derive_key(secret, b"mask " + context)), modes.CTR(bytes(16))).encryptor()
