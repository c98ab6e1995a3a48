import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fedext.core.errors import SettingError
from fedext.tasks.datasets import load
from fedext.tasks.loaders.images import read_pictures
from tests.tasks.files import write_images


@pytest.mark.parametrize(("test_name", "suffix"), [("test", ".png"), ("Val", ".JPG")])
def test_folders_read_as_torchvision_reads_them(tmp_path, test_name, suffix):
    folders = [write_images(tmp_path / name, suffix=suffix, seed=len(name)) for name in ("train", test_name)]
    theirs = [ImageFolder(folder, transforms.ToTensor()) for folder in folders]
    pixels = [torch.stack([image for image, _ in dataset]) for dataset in theirs]
    sd, mean = torch.std_mean(pixels[0], (0, 2, 3), correction=0, keepdim=True)
    for clutter in ("train/dark/._0.png", "train/dark/Thumbs.db", "train/.DS_Store"):
        (tmp_path / clutter).write_bytes(b"\0")
    data = load("images", tmp_path)
    for ours, expected, dataset in zip((data.train, data.test), pixels, theirs, strict=True):
        assert torch.allclose(ours.tensors[0], (expected - mean) / sd, atol=1e-5)
        assert ours.tensors[1].tolist() == dataset.targets


def test_without_a_test_folder_a_fifth_is_held_out_and_train_can_be_a_class(tmp_path):
    (write_images(tmp_path) / "light").rename(tmp_path / "train")
    data = load("images", tmp_path)
    assert (len(data.train), len(data.test), data.encoding["classes"]) == (8, 2, ["dark", "train"])
    assert all((image.mean() > 0) == label for image, label in (*data.train, *data.test))


GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


def save_turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


def save_as_ink(path):
    Image.fromarray(np.dstack([0 * GREY, 255 - GREY])).save(path)


@pytest.mark.parametrize(
    "save",
    [
        save_turned,
        save_as_ink,
        Image.fromarray(GREY.astype(np.uint16) * 257).save,
        Image.fromarray(GREY).convert("P").save,
        Image.fromarray(GREY).convert("RGBA").save,
    ],
    ids=["turned", "transparent", "16 bits", "palette", "rgba"],
)
def test_a_picture_reads_as_it_is_shown(tmp_path, save):
    save(tmp_path / "a.png")
    (pixels,) = read_pictures([[tmp_path / "a.png"]], tmp_path)
    assert all(np.allclose(channel * 255, GREY, atol=1e-3) for channel in pixels[0].numpy())


def test_pictures_of_several_sizes_are_cut_to_their_centres(tmp_path):
    wide = np.zeros((128, 384, 3), np.uint8)
    wide[:, 100:284, 0] = 255
    Image.fromarray(wide).save(tmp_path / "wide.png")
    Image.fromarray(GREY).save(tmp_path / "grey.png")
    (pixels,) = read_pictures([[tmp_path / "wide.png", tmp_path / "grey.png"]], tmp_path)
    assert pixels.shape == (2, 3, 64, 64)
    assert pixels[0].mean((1, 2)).tolist() == [1, 0, 0]


@pytest.mark.parametrize(("length", "message"), [(0, "it is not an image"), (200, "truncated")])
def test_a_damaged_picture_is_named(tmp_path, length, message):
    path = write_images(tmp_path) / "dark" / "3.png"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(SettingError, match=rf"3\.png: .*{message}"):
        load("images", tmp_path)


def test_a_wrong_layout_is_refused(tmp_path):
    write_images(tmp_path / "train")
    with pytest.raises(SettingError, match="a folder of images for each class"):
        load("images", tmp_path / "train" / "dark")
    (write_images(tmp_path / "test") / "dark").rename(tmp_path / "test" / "dim")
    with pytest.raises(SettingError, match="has the class 'dim'"):
        load("images", tmp_path)


def test_too_many_pixels_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("fedext.tasks.data.MAX_BYTES", 10 * 3 * 12 * 16 * 4 - 1)
    with pytest.raises(SettingError, match="in memory"):
        load("images", write_images(tmp_path))
