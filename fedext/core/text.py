"""The one place where the bytes of a user's file become text."""

import logging

from fedext.core.errors import SettingError

# Latin-1 fits any bytes. It is read as Windows-1252, as browsers do, since that is what Windows means by it.
_CODECS = {"utf_8": "utf-8-sig", "utf_16": "utf-16", "latin_1": "cp1252"}

log = logging.getLogger("flwr.fedext")


def decode(data: bytes, source: object, errors: str = "backslashreplace") -> str:
    """Read UTF-8, UTF-16 or Windows-1252. Escapes keep names apart even in a code page that is none of these."""
    from charset_normalizer import from_bytes

    # With no chunk to judge by, the first encoding that fits wins, however little a table looks like a language.
    match = from_bytes(data, steps=1, chunk_size=0, cp_isolation=list(_CODECS), preemptive_behaviour=False)[0]
    if match.encoding == "latin_1":
        if b"\0" in data:
            raise SettingError(f"{source} is damaged, or is not text. Save it again in UTF-8.")
        log.warning("%s is not in UTF-8, and is read as Windows-1252.", source)
    return data.decode(_CODECS[match.encoding], errors)
