import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedext.core.errors import SettingError
from fedext.core.text import decode

TEXTS = ["", "é", "a,é", "\x1b\x07§§§¤¤éÉéÉ;;;" * 40, "# coding: latin-1\né", "1,2\n" * 3_000_000 + "Zürich, 5 €"]


@pytest.mark.parametrize("text", TEXTS, ids=["empty", "one letter", "tiny", "messy", "misdeclared", "far down"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_comes_back_as_it_was_saved(text, encoding):
    assert decode(text.encode(encoding), "a.txt") == text


@given(st.text(), st.sampled_from(["utf-8", "utf-16-le", "utf-16-be"]))
def test_any_unicode_comes_back(text, encoding):
    assert decode(f"\ufeffa{text}".encode(encoding), "a.txt") == f"a{text}"
    assert decode(f"a{text}".encode(), "a.txt") == f"a{text}"


def test_a_byte_that_windows_1252_lacks_changes_no_other(caplog):
    assert decode(b"\x80 \x81", "a.txt") == "€ \\x81"
    assert "a.txt is not in UTF-8, and is read as Windows-1252" in caplog.text


def test_half_a_character_of_utf_16_is_refused():
    with pytest.raises(SettingError, match=r"a\.txt is damaged"):
        decode("abc".encode("utf-16")[:-1], "a.txt")
