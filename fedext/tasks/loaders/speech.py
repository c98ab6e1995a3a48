"""`--dataset speech-commands` spots keywords, in a folder laid out as Speech Commands (Warden, arXiv 1804.03209):

    yes/0a7c2a8d_nohash_0.wav    WORD/SPEAKER_nohash_N.wav
    testing_list.txt             optional: the test set, with one WORD/FILE.wav on each line
    validation_list.txt          optional: these clips are left out
    _background_noise_/          ignored

The speakers are the owners. If no file has `_nohash_` in its name, there are no owners. A clip may have any rate from
4 to 384 kHz, any number of channels, and integer or float samples. It becomes one second of mono at 16 kHz: a shorter
clip is padded, and a longer one gives its loudest second.

The model gets a frame of 25 ms for every 10 ms, standardised by the training set. A frame is 40 Mel-frequency cepstral
coefficients (MFCCs). With `speech-commands:mel` it is the log power in 128 Mel bands, from a DFT of 1,024 points. Those
two numbers are from TimelyFL's light keyword model (arXiv 2304.06947). The rest is our choice, and the same for both
inputs: a Hann window, and triangular bands on HTK's Mel scale from 20 Hz to 8 kHz.
"""

import struct
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TypeAlias

import numpy as np
import scipy  # it imports its parts when they are first used, and signal is slow
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from fedext.core.errors import SettingError
from fedext.tasks.data import Data, Indices, hold_out, refuse_too_large, standardised
from fedext.tasks.loaders.folders import existing, files_under, name_of, read_text, subfolders

_AFTER_SPEAKER = "_nohash_"
RATE = 16_000
_FRAME, _HOP = 400, 160  # 25 ms, every 10 ms
_LOWEST_HERTZ, _FLOOR = 20, 1e-6
_MAX_BYTES, _RATES = 64 * 2**20, range(4_000, 384_001)
Features: TypeAlias = Callable[[NDArray[np.float64]], NDArray[np.float64]]


def log_mel(samples: NDArray[np.float64], bands: int = 128, dft: int = 1024) -> NDArray[np.float64]:
    """Return (bands, frames): the log power in each mel band, under a Hann window that is padded to `dft` samples.

    The defaults are the input of the light keyword model of TimelyFL (arXiv 2304.06947).
    """
    window, triangles = _filters(bands, dft)
    spectra = scipy.fft.rfft(np.lib.stride_tricks.sliding_window_view(samples, _FRAME)[::_HOP] * window, dft)
    power: NDArray[np.float64] = triangles @ (spectra.real**2 + spectra.imag**2).T
    return np.log(np.maximum(power, _FLOOR))


def mfcc(samples: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return (coefficients, frames): the orthonormal DCT-II of 40 such bands."""
    return np.asarray(scipy.fft.dct(log_mel(samples, bands=40, dft=_FRAME), axis=0, norm="ortho"))


FEATURES: dict[str, Features] = {"speech-commands": mfcc, "speech-commands:mel": log_mel}


def speech_commands(folder: Path | None, features: Features = mfcc) -> Data:
    folder = existing(folder, "speech-commands", "WORD/*.wav")
    found = {word: files_under(word, [".wav"]) for word in subfolders(folder) if word.name != "_background_noise_"}
    words = {name_of(word): paths for word, paths in found.items() if paths}
    if len(words) < 2:
        raise SettingError(f"{folder} must have a folder of .wav files for each word, and at least two words.")
    lists = {path.name.lower(): path for path in folder.iterdir()}
    validation, list_path = _listed(lists.get("validation_list.txt")), lists.get("testing_list.txt")
    clips = {
        path: (label, f"{word}/{name_of(path)}") for label, (word, paths) in enumerate(words.items()) for path in paths
    }
    paths = [path for path, (_, name) in clips.items() if name not in validation]
    refuse_too_large(len(paths) * features(np.zeros(RATE)).size, folder)
    speakers = _speakers(paths)
    if list_path:
        testing = _listed(list_path)
        is_test = np.array([clips[path][1] in testing for path in paths], bool)
        if is_test.all() or not is_test.any():
            raise SettingError(f"{list_path} must name some of the clips but not all, each as WORD/FILE.wav.")
    parts = (np.flatnonzero(~is_test), np.flatnonzero(is_test)) if list_path else hold_out(len(paths), speakers)
    inputs = [read_clips([paths[index] for index in part], features) for part in parts]
    labels = [torch.tensor([clips[paths[index]][0] for index in part]) for part in parts]
    owners = None if speakers is None else np.unique(speakers[parts[0]], return_inverse=True)[1]
    # The published list holds out whole speakers, so no client has test clips of its own.
    test_owners = None if speakers is None or list_path else speakers[parts[1]]
    return standardised(inputs, labels, list(words), (owners, test_owners), axis=2)


def _listed(path: Path | None) -> set[str]:
    lines = read_text(path).splitlines() if path else []
    return {line.strip().replace("\\", "/").removeprefix("./") for line in lines}


def _speakers(paths: list[Path]) -> Indices | None:
    unnamed = [path for path in paths if _AFTER_SPEAKER not in path.name]
    if len(unnamed) == len(paths):
        return None
    if unnamed:
        raise SettingError(f"{unnamed[0]} names no speaker, as other clips do. Rename it SPEAKER{_AFTER_SPEAKER}0.wav.")
    return np.unique([name_of(path).partition(_AFTER_SPEAKER)[0] for path in paths], return_inverse=True)[1]


def read_clips(paths: Sequence[Path], features: Features) -> torch.Tensor:
    """Return a tensor (N, 1, features, frames)."""
    inputs = np.empty((len(paths), 1, *features(np.zeros(RATE)).shape), np.float32)
    with threadpool_limits(1):  # the products are too small to share out
        for row, path in zip(inputs, paths, strict=True):
            row[0] = features(read_second(path))
    return torch.from_numpy(inputs)


def read_second(path: Path) -> NDArray[np.float64]:
    """Return mono samples from -1 to 1 at 16 kHz. A shorter clip is padded, and a longer gives its loudest second."""
    from scipy.io import wavfile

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
        samples = scipy.signal.resample_poly(samples, RATE, rate)
    if len(samples) > RATE:
        energy = np.concatenate([[0], np.cumsum(samples**2)])
        samples = samples[(energy[RATE:] - energy[:-RATE]).argmax() :][:RATE]
    return np.pad(samples, (0, RATE - len(samples)))


@cache
def _filters(bands: int, dft: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The bands are triangles whose corners lie evenly on HTK's mel scale, which is linear in log(700 + hertz)."""
    corners = np.geomspace(700 + _LOWEST_HERTZ, 700 + RATE / 2, bands + 2) - 700
    hertz = scipy.fft.rfftfreq(dft, 1 / RATE)
    triangles = [np.interp(hertz, corners[band : band + 3], [0, 1, 0]) for band in range(bands)]
    return scipy.signal.get_window("hann", _FRAME), np.array(triangles)
