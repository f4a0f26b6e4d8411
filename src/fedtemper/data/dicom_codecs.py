"""A pydicom plugin for the JPEG family, on imagecodecs.

pydicom's own plugins for lossless JPEG are under the GPL (pylibjpeg-libjpeg), or can abort the process on a
damaged file (GDCM). These codecs are libjpeg-turbo, CharLS and OpenJPEG, all under BSD licences.
"""

import threading
from functools import cache
from typing import Any

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder

_registering = threading.Lock()


def _decode_jpeg(frame: bytes) -> np.ndarray:
    """Decode `frame` without color conversion, which pydicom does."""
    samples = imagecodecs.jpeg8_decode(frame)
    if samples.ndim == 2:
        return samples
    return imagecodecs.jpeg8_decode(frame, colorspace="RGB", outcolorspace="RGB")


_CODECS: dict[str, Any] = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), _decode_jpeg),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, imagecodecs.jpeg2k_decode),
}


def register() -> None:
    with _registering:
        _register_once()


@cache
def _register_once() -> None:
    for syntax in _CODECS:
        try:
            decoder = get_decoder(syntax)
        except NotImplementedError:
            continue
        decoder.add_plugin("fedtemper", (__name__, "decode_frame"))


def is_available(syntax: str) -> bool:
    return syntax in _CODECS


def decode_frame(frame: bytes, runner: Any) -> bytes:
    samples = _CODECS[runner.transfer_syntax](frame)
    runner.set_option("bits_allocated", 8 * samples.itemsize)
    if samples.ndim == 3:
        runner.set_option("planar_configuration", 0)
    if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # OpenJPEG has undone these
        runner.set_option("photometric_interpretation", "RGB")
    return samples.tobytes()
