"""Writes small data sets in their published formats."""

import pickle
import struct
import wave

import numpy as np
from PIL import Image


class Python2Pickler(pickle._Pickler):
    """CIFAR was written by Python 2, whose strings are bytes and have opcodes that Python 3 never writes."""

    def save_string(self, value):
        data = value.encode() if isinstance(value, str) else value
        is_short = len(data) < 256
        self.write(b"U" + bytes([len(data)]) if is_short else b"T" + struct.pack("<i", len(data)))
        self.write(data)
        self.memoize(value)

    dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}


def dump_as_python2(value, file):
    Python2Pickler(file, 2).dump(value)


def write_cifar(root, classes, size=7, dump=dump_as_python2, order="C", is_binary=False):
    ten = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    kind = {10: ("batches-py", "batches-bin"), 100: ("python", "binary")}[classes][is_binary]
    (folder := root / f"cifar-{classes}-{kind}").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name in ten if classes == 10 else ["train", "test"]:
        pixels = np.asarray(rng.integers(256, size=(size, 3072), dtype=np.uint8), order=order)
        fine, coarse = rng.integers(classes, size=size).tolist(), rng.integers(20, size=size).tolist()
        labels = {"labels": fine} if classes == 10 else {"coarse_labels": coarse, "fine_labels": fine}
        with (folder / f"{name}{'.bin' * is_binary}").open("wb") as file:
            if is_binary:
                file.write(np.column_stack([*np.array(list(labels.values()), np.uint8), pixels]).tobytes())
            else:
                dump({"batch_label": name, **labels, "data": pixels, "filenames": [f"{i}.png" for i in fine]}, file)
    names = [str(label) for label in range(classes)]
    for name, key in (("batches.meta", "label_names"), ("meta", "fine_label_names")):
        (folder / name).write_bytes(pickle.dumps({key: names}))
    return folder


def tone(hertz, seconds=1.0, rate=16_000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def write_wav(path, samples, rate=16_000, width=2, channels=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    whole = np.round(np.repeat(samples, channels) * 2 ** (8 * width - 1)).astype("<i8") + (128 if width == 1 else 0)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(whole.view(np.uint8).reshape(-1, 8)[:, :width].tobytes())
    return path


def write_speech(folder, speakers=4, takes=3):
    """A low word and a high one, in noise."""
    rng = np.random.default_rng(0)
    for word, hertz in (("high", 2000), ("low", 300)):
        for speaker in range(speakers):
            for take in range(takes):
                samples = tone(hertz + speaker % 50) + rng.normal(0, 0.02, 16_000)
                write_wav(folder / word / f"{speaker:08x}_nohash_{take}.wav", samples)
    write_wav(folder / "_background_noise_" / "running_tap.wav", rng.normal(0, 0.1, 48_000))
    return folder


def write_images(folder, each=5, size=(12, 16), suffix=".png", seed=0):
    """A dark class and a light one."""
    rng = np.random.default_rng(seed)
    for name, lowest in (("dark", 0), ("light", 128)):
        (folder / name).mkdir(parents=True)
        for number in range(each):
            pixels = rng.integers(lowest, lowest + 128, (*size, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}{suffix}")
    return folder
