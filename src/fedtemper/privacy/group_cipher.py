"""A secure sum whose result only the sites can read.

The first site of the group adds a pad to its summand, and puts the pad's key beside it, wrapped for each
other site. The coordinator adds the summands as usual and returns the total, from which each site removes the
pad.
"""

import numpy as np
from cryptography.hazmat.primitives.keywrap import InvalidUnwrap, aes_key_unwrap, aes_key_wrap

from fedtemper.privacy.masks import Masker, create_key_stream, derive_key

_WRAPPED_KEY_WORDS = 10


def count_encrypted_words(word_count: int, site_count: int) -> int:
    """Return the length of what `GroupCipher.encrypt` makes of `word_count` words."""
    return _WRAPPED_KEY_WORDS * site_count + word_count


class GroupCipher:
    """One site's side of one such sum.

    Args:
        masker: Has the site's name, and the secret that it shares with each other site.
        private_key: A secret of this site alone, from which it derives the pad's key if it is the first.
        group: The sites in the sum.
        context: Identifies the sum, so that no pad is used twice.
    """

    def __init__(self, masker: Masker, private_key: bytes, group: list[str], context: str) -> None:
        self._masker, self._group, self._context = masker, sorted(group), context.encode()
        self._is_first = masker.name == self._group[0]
        self._local_pad_key = derive_key(private_key, b"pad " + self._context)

    def encrypt(self, words: np.ndarray) -> np.ndarray:
        """Return this site's share of the encrypted sum of `words`. It must still be masked."""
        wrapped_keys = np.zeros((len(self._group), _WRAPPED_KEY_WORDS), np.uint32)
        if self._is_first:
            for row, peer in zip(wrapped_keys[1:], self._group[1:], strict=True):
                row[:] = np.frombuffer(
                    aes_key_wrap(self._derive_wrapping_key(peer), self._local_pad_key), "<u4"
                )
            words = words + _generate_pad(self._local_pad_key, len(words))
        return np.concatenate([wrapped_keys.ravel(), words])

    def decrypt(self, total: np.ndarray) -> np.ndarray:
        """Return the sum of all sites' words. Raises ValueError for another group's or context's `total`."""
        wrapped_keys, words = np.split(total, [count_encrypted_words(0, len(self._group))])
        pad_key = self._local_pad_key
        if not self._is_first:
            wrapped_key = wrapped_keys.reshape(len(self._group), -1)[self._group.index(self._masker.name)]
            try:
                pad_key = aes_key_unwrap(
                    self._derive_wrapping_key(self._group[0]), wrapped_key.astype("<u4").tobytes()
                )
            except InvalidUnwrap:
                raise ValueError("its key is not from the first site of the group") from None
        return words - _generate_pad(pad_key, len(words))

    def _derive_wrapping_key(self, peer: str) -> bytes:
        return derive_key(self._masker.secrets[peer], b"key wrap " + self._context)


def _generate_pad(key: bytes, word_count: int) -> np.ndarray:
    return np.frombuffer(create_key_stream(key, b"pad").update(bytes(4 * word_count)), "<u4")
