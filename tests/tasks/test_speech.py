import numpy as np
import pytest
import torch
from scipy.io import wavfile

from fedext.core.errors import SettingError
from fedext.tasks.datasets import load, share_out
from fedext.tasks.loaders.speech import log_mel, mfcc, read_second
from tests.tasks.files import tone, write_speech, write_wav


def test_mfcc_agrees_with_the_log_mel_spectrogram_of_transformers():
    audio = pytest.importorskip("transformers.audio_utils")
    samples = tone(440) + np.random.default_rng(0).normal(0, 0.05, 16_000)
    samples[12_000:] = 0
    bands = audio.mel_filter_bank(201, 40, 20, 8000, 16_000, mel_scale="htk")
    logs = audio.spectrogram(
        *(samples, audio.window_function(400, "hann"), 400, 160),
        **{"power": 2, "center": False, "mel_filters": bands, "mel_floor": 1e-6, "log_mel": "log"},
    )
    cosines = np.sqrt(2 / 40) * np.cos(np.pi / 40 * np.outer(np.arange(40), np.arange(40) + 0.5))
    cosines[0] /= np.sqrt(2)
    np.testing.assert_allclose(mfcc(samples), cosines @ logs, atol=1e-4)


def test_the_mel_input_agrees_with_the_spectrogram_of_transformers(tmp_path):
    audio = pytest.importorskip("transformers.audio_utils")
    samples = tone(440) + np.random.default_rng(0).normal(0, 0.05, 16_000)
    samples[12_000:] = 0
    bands = audio.mel_filter_bank(513, 128, 20, 8000, 16_000, mel_scale="htk")
    settings = {"power": 2, "center": False, "mel_filters": bands, "mel_floor": 1e-6, "log_mel": "log"}

    def reference(samples):
        return audio.spectrogram(samples, audio.window_function(400, "hann"), 400, 160, 1024, **settings)

    np.testing.assert_allclose(log_mel(samples), reference(samples), atol=1e-4)
    (write_speech(tmp_path) / "testing_list.txt").write_text("low/00000000_nohash_0.wav")
    data = load("speech-commands:mel", tmp_path)
    assert data.input_shape == (1, 128, 98)
    restored = data.test[0][0][0].T * torch.tensor(data.encoding["sds"]) + torch.tensor(data.encoding["means"])
    clip = wavfile.read(tmp_path / "low" / "00000000_nohash_0.wav")[1] / 2**15
    np.testing.assert_allclose(restored.T, reference(clip), atol=1e-4)


@pytest.mark.parametrize(
    ("rate", "width", "channels"), [(16_000, 2, 1), (16_000, 1, 1), (44_100, 3, 2), (48_000, 4, 1), (8000, 2, 2)]
)
def test_any_rate_depth_and_number_of_channels_gives_the_same_sound(tmp_path, rate, width, channels):
    path = write_wav(tmp_path / "a.wav", tone(440, rate=rate), rate, width, channels)
    np.testing.assert_allclose(read_second(path)[50:-50], tone(440)[50:-50], atol=0.005)


def test_a_short_clip_is_padded_and_a_long_one_gives_its_loudest_second(tmp_path):
    loud = np.full(16_000, 0.5, np.float32)
    wavfile.write(tmp_path / "short.wav", 16_000, loud[:9000])
    wavfile.write(tmp_path / "long.wav", 16_000, np.concatenate([loud[:7000] / 9, loud, loud / 9]))
    assert read_second(tmp_path / "short.wav").tolist() == [0.5] * 9000 + [0] * 7000
    assert read_second(tmp_path / "long.wav").tolist() == loud.tolist()


def test_the_lists_decide_the_test_set_and_speakers_are_owners(tmp_path):
    write_speech(tmp_path)
    for name, speaker in (("testing", 0), ("validation", 2)):
        lines = [f"{word}\\{speaker:08x}_nohash_{take}.wav\r\n" for word in ("high", "low") for take in range(3)]
        (tmp_path / f"{name}_list.txt").write_bytes("".join(lines).encode("utf-8-sig"))
    data = load("speech-commands", tmp_path)
    assert (data.classes, data.input_shape, data.encoding["classes"]) == (2, (1, 40, 98), ["high", "low"])
    assert data.owners.tolist() == [0, 0, 0, 1, 1, 1] * 2
    assert [labels.tolist() for labels in data.labels] == [[0] * 6 + [1] * 6, [0] * 3 + [1] * 3]
    assert torch.allclose(data.train.tensors[0].std((0, 1, 3), correction=0), torch.ones(40), atol=1e-4)
    restored = data.test[3][0][0].T * torch.tensor(data.encoding["sds"]) + torch.tensor(data.encoding["means"])
    np.testing.assert_allclose(restored.T, mfcc(read_second(tmp_path / "low" / "00000000_nohash_0.wav")), atol=1e-4)
    assert sum(map(len, share_out(data, "natural", 2, 0)[1])) == 6


def test_without_lists_a_fifth_of_each_speakers_clips_is_held_out(tmp_path):
    data = load("speech-commands", write_speech(tmp_path, speakers=3, takes=5))
    assert (np.bincount(data.owners).tolist(), np.bincount(data.test_owners).tolist()) == ([8] * 3, [2] * 3)


@pytest.mark.parametrize("length", [0, 3, 20, 36, 44, 1000])
def test_a_clip_that_is_cut_off_is_named(tmp_path, length):
    path = write_speech(tmp_path) / "low" / "00000001_nohash_1.wav"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(SettingError, match=r"00000001_nohash_1\.wav as a WAV file"):
        load("speech-commands", tmp_path)


def test_a_wrong_layout_is_refused(tmp_path):
    write_speech(tmp_path)
    with pytest.raises(SettingError, match="files for each word"):
        load("speech-commands", tmp_path / "low")
    with pytest.raises(SettingError, match=r"speech-commands:mel, .* not 'speech-commands:mels'"):
        load("speech-commands:mels", tmp_path)
    (tmp_path / "testing_list.txt").write_text("up/1_nohash_0.wav")
    with pytest.raises(SettingError, match="must name some of the clips"):
        load("speech-commands", tmp_path)
    write_wav(tmp_path / "low" / "mine.wav", tone(300))
    with pytest.raises(SettingError, match=r"mine\.wav names no speaker"):
        load("speech-commands", tmp_path)
