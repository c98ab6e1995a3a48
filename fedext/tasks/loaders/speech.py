"""Keyword spotting on folders laid out as Speech Commands (Warden, arXiv 1804.03209): WORD/SPEAKER_nohash_N.wav."""

import math
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import TensorDataset

from fedext.core.errors import SettingError
from fedext.tasks.data import Data, Indices, hold_out, refuse_too_large
from fedext.tasks.loaders.folders import existing, files_under, name_of, read_text, subfolders
from fedext.tasks.loaders.scaling import standardise

_AFTER_SPEAKER = "_nohash_"


def speech_commands(folder: Path | None) -> Data:
    from fedext.tasks.loaders.audio import MFCC_SHAPE, mfcc, read_second  # scipy.signal is slow to import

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
    refuse_too_large(len(paths) * math.prod(MFCC_SHAPE), folder)
    speakers = _speakers(paths)
    if list_path:
        testing = _listed(list_path)
        is_test = np.array([clips[path][1] in testing for path in paths], bool)
        if is_test.all() or not is_test.any():
            raise SettingError(f"{list_path} must name some of the clips but not all, each as WORD/FILE.wav.")
    parts = (np.flatnonzero(~is_test), np.flatnonzero(is_test)) if list_path else hold_out(len(paths), speakers)
    sets = []
    for part in parts:
        features = np.empty((len(part), 1, *MFCC_SHAPE), np.float32)
        with threadpool_limits(1):  # the products are too small to share out
            for row, index in zip(features, part, strict=True):
                row[0] = mfcc(read_second(paths[index]))
        sets.append(TensorDataset(torch.from_numpy(features), torch.tensor([clips[paths[i]][0] for i in part])))
    train, test = sets
    encoding = {"classes": list(words), **standardise(train.tensors[0], test.tensors[0], axis=2)}
    if speakers is None:
        return Data(train, test, len(words), encoding=encoding)
    owners = np.unique(speakers[parts[0]], return_inverse=True)[1]
    # The published list holds out whole speakers, so no client has test clips of its own.
    return Data(train, test, len(words), owners, None if list_path else speakers[parts[1]], encoding)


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
