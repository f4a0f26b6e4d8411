"""Image signatures: short vectors that are close for near-duplicates.

An image is expanded in the lowest Fourier-Bessel harmonics of its inscribed disk. Rotating or mirroring it
multiplies the (cosine, sine) coefficients of each angular order by an orthogonal 2x2 matrix, so the square
root of their Gram matrix is invariant. A signature is those matrices at unit length, and is therefore also
invariant to size, aspect ratio, brightness and contrast.
"""

from functools import cache, lru_cache

import numpy as np
from scipy.special import jn_zeros, jv

from fedtemper.data.pixels import LUMA

SIGNATURE_VERSION = 2  # in cache keys
_DCT_SIZE = 12
_MAX_WAVENUMBER = 13.5  # radians per disk radius, which the DCT resolves
_MIN_RELATIVE_CONTRAST = 1e-4
_VALUES_PER_BLOCK = 2**22


@lru_cache(maxsize=256)
def _get_dct_matrix(side: int, channel_count: int = 1) -> np.ndarray:
    """Return a (side * channel_count, _DCT_SIZE) DCT that is scale-invariant and converts color to gray."""
    angles = np.pi * (np.arange(side)[:, None] + 0.5) * np.arange(_DCT_SIZE) / side
    basis = np.cos(angles) / side
    basis[:, 0] /= 2**0.5
    basis[:, side:] = 0
    weights = LUMA if channel_count == 3 else np.full(channel_count, 1 / channel_count)
    return np.kron(basis, weights[:, None]).astype(np.float32)


def _compute_dct(images: np.ndarray) -> np.ndarray:
    count, height, width, channel_count = images.shape
    lines, matrix = images.reshape(count * height, -1), _get_dct_matrix(width, channel_count)
    step = max(1, _VALUES_PER_BLOCK // lines.shape[1])
    blocks = [lines[start : start + step].astype(np.float32) @ matrix for start in range(0, len(lines), step)]
    return (_get_dct_matrix(height).T @ np.concatenate(blocks).reshape(count, height, -1)).reshape(count, -1)


@cache
def _get_wavenumbers() -> list[np.ndarray]:
    """Return the radial wavenumbers of each angular order."""
    zeros = (jn_zeros(order, 8) for order in range(int(_MAX_WAVENUMBER)))
    return [row[row <= _MAX_WAVENUMBER] for row in zeros if row[0] <= _MAX_WAVENUMBER]


@cache
def _get_projection() -> np.ndarray:
    """Return the matrix from DCT coefficients to `compute_harmonics`'s columns."""
    axis = (np.arange(64) + 0.5) / 32 - 1
    radius, angle = np.hypot(axis, axis[:, None]), np.arctan2(axis[:, None], axis)
    rows = []
    for order, wavenumbers in enumerate(_get_wavenumbers()):
        # Orthonormal, then weighted towards detail, in which distinct scans of one anatomy differ most.
        radial = [(radius < 1) * jv(order, k * radius) / abs(jv(order + 1, k)) * k**0.5 for k in wavenumbers]
        angular = [2**0.5 * wave(order * angle) for wave in (np.cos, np.sin)] if order else [1]
        harmonics = _compute_dct(np.stack([item * wave for item in radial for wave in angular])[..., None])
        if not order:  # the first combination is the mean brightness, and the others are orthogonal to it
            harmonics = np.linalg.qr(harmonics[:, :1], mode="complete").Q.T @ harmonics
        rows.append(harmonics)
    return np.concatenate(rows).T.astype(np.float32)


def compute_harmonics(images: np.ndarray) -> np.ndarray:
    """Return a row of harmonic coefficients for each of the N,H,W,C `images`. The first is its brightness."""
    return _compute_dct(images) @ _get_projection()


def compute_signatures(harmonics: np.ndarray) -> np.ndarray:
    """Return a unit vector for each row of `harmonics`, lowest frequencies first, or zeros if it is blank."""
    radial, *angular = _get_wavenumbers()
    coefficients = np.ascontiguousarray(harmonics.T)
    features, frequencies = [coefficients[1 : len(radial)]], [radial[1:]]
    start = len(radial)
    for wavenumbers in angular:
        pairs = coefficients[start : (start := start + 2 * len(wavenumbers))]
        rows, columns = np.triu_indices(len(wavenumbers))
        weights = np.where(rows == columns, 1, 2**0.5).astype(np.float32)[:, None]
        features.append(_compute_gram_root(pairs[::2], pairs[1::2], rows, columns) * weights)
        frequencies.append((wavenumbers[rows] + wavenumbers[columns]) / 2)
    signatures = np.concatenate(features)[np.concatenate(frequencies).argsort(kind="stable")]
    lengths = np.sqrt(np.einsum("ij,ij->j", signatures, signatures))
    lengths[lengths <= _MIN_RELATIVE_CONTRAST * np.abs(coefficients[0])] = np.inf
    return np.ascontiguousarray((signatures / lengths).T)


def _compute_gram_root(
    cosines: np.ndarray, sines: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return the entries (`rows`, `columns`) of the square root of c c^T + s s^T, for each column c and s."""
    angle = np.arctan2(2 * (cosines * sines).sum(0), (cosines**2 - sines**2).sum(0)) / 2
    cos, sin = np.cos(angle), np.sin(angle)
    major, minor = (
        axis[rows] * (axis / (np.sqrt((axis**2).sum(0)) + 1e-30))[columns]
        for axis in (cos * cosines + sin * sines, cos * sines - sin * cosines)
    )
    return major + minor
