import pytest

from fedext.core.errors import SettingError
from fedext.store.files import read_toml

TEXT = 'format = 1\nfleet = "café.csv"\n\n[parameters.fedbuff]\nbuffer_size = 2\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, newline, encoding):
    (tmp_path / "e.toml").write_text(TEXT, encoding, newline=newline)
    assert read_toml(tmp_path / "e.toml", 1) == {"fleet": "café.csv", "parameters": {"fedbuff": {"buffer_size": 2}}}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xff\x00\xe9", "damaged, or is not text"),
        (rb'fleet = "C:\Users\fleet.csv"', "line 1.* 'single quotes'"),
        (b"#" * (2**20 + 1), "larger than 1 MiB"),
    ],
    ids=["encoding", "backslash", "size"],
)
def test_a_fault_is_named(tmp_path, data, message):
    (tmp_path / "e.toml").write_bytes(data)
    with pytest.raises(SettingError, match=message):
        read_toml(tmp_path / "e.toml", 1)
