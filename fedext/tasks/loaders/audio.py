"""One second of a WAV file, as mel-frequency cepstral coefficients."""

import struct
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import fft, signal
from scipy.io import wavfile

from fedext.core.errors import SettingError

RATE = 16_000
_FRAME, _HOP, _BANDS = 400, 160, 40  # 25 ms, every 10 ms
_LOWEST_HERTZ, _FLOOR = 20, 1e-6
_MAX_BYTES, _RATES = 64 * 2**20, range(4_000, 384_001)

MFCC_SHAPE = (_BANDS, 1 + (RATE - _FRAME) // _HOP)


def read_second(path: Path) -> NDArray[np.float64]:
    """Return mono samples from -1 to 1 at 16 kHz. A shorter clip is padded, and a longer gives its loudest second."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES // 2**20} MiB")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", wavfile.WavFileWarning)  # about editors' own chunks
            warnings.filterwarnings("error", "Reached EOF prematurely")
            rate, raw = wavfile.read(path)
        if not raw.size or rate not in _RATES or not np.isfinite(raw).all():
            raise ValueError("it holds no sound, or its rate is not from 4 to 384 kHz")
    # SciPy raises the last two for a header without samples or channels.
    except (OSError, ValueError, struct.error, wavfile.WavFileWarning, UnboundLocalError, ZeroDivisionError) as error:
        reason = str(error).rstrip(".")
        raise SettingError(f"Cannot read {path} as a WAV file: {reason}. Remove it, or save it as PCM.") from None
    samples = raw.reshape(len(raw), -1).mean(1, dtype=np.float64)
    if raw.dtype.kind != "f":
        samples = samples / 2 ** (8 * raw.itemsize - 1) - (raw.dtype.kind == "u")
    if rate != RATE:
        samples = signal.resample_poly(samples, RATE, rate)
    if len(samples) > RATE:
        energy = np.concatenate([[0], np.cumsum(samples**2)])
        samples = samples[(energy[RATE:] - energy[:-RATE]).argmax() :][:RATE]
    return np.pad(samples, (0, RATE - len(samples)))


def mfcc(samples: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return (coefficients, frames): the orthonormal DCT-II of the log power in each mel band, under a Hann window."""
    window, bands = _filters()
    spectra = fft.rfft(np.lib.stride_tricks.sliding_window_view(samples, _FRAME)[::_HOP] * window)
    power = bands @ (spectra.real**2 + spectra.imag**2).T
    return np.asarray(fft.dct(np.log(np.maximum(power, _FLOOR)), axis=0, norm="ortho"))


@cache
def _filters() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The bands are triangles whose corners lie evenly on HTK's mel scale, which is linear in log(700 + hertz)."""
    corners = np.geomspace(700 + _LOWEST_HERTZ, 700 + RATE / 2, _BANDS + 2) - 700
    hertz = fft.rfftfreq(_FRAME, 1 / RATE)
    bands = [np.interp(hertz, corners[band : band + 3], [0, 1, 0]) for band in range(_BANDS)]
    return signal.get_window("hann", _FRAME), np.array(bands)
