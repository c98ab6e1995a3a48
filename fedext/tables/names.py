"""Names as people type them: which are meant as the same, and which only look it."""

import re
from collections.abc import Iterable
from unicodedata import category, normalize

_MARKS = re.compile(r"\d+|[+<>≤≥]|-(?!\w)")  # what tells CD4+ from CD4-, and 10.1.11 from 10.11.1
_PADDED_NUMBER = re.compile(r"^0*(\d+)(?:[.,]0+)?$")


def canonical(name: str) -> str:
    """Reduce a name to what stays when its case, spacing and punctuation change."""
    return re.sub(r"[\W_]+", "", normalize("NFKC", name)).casefold() or name


def appearance(name: str) -> str:
    """Reduce a name to what the eye takes in: no case, no invisible characters, and one form of spaces and accents."""
    seen = name if name.isascii() else "".join(c for c in normalize("NFKC", name) if category(c) != "Cf")
    return " ".join(seen.casefold().split())


def lookalikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Return two different names that may be meant as one, such as Yes and yes, or 1 and 01."""
    seen: dict[str, str] = {}
    for name in names:
        garbled = name.encode().decode("cp1252", "backslashreplace")  # as in files joined from two encodings
        for key in (_PADDED_NUMBER.sub(r"\1", appearance(name).rstrip(".")), name, garbled):
            if (first := seen.setdefault(key, name)) != name:
                return first, name
    return None


class Names:
    """Finds the places of a name in a list."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_key: dict[str, dict[str, list[int]]] = {}
        for place, name in enumerate(names):
            self._by_key.setdefault(canonical(name), {}).setdefault(name, []).append(place)

    def like(self, name: str) -> list[int]:
        """Find it in any case, spacing and punctuation."""
        return sorted(place for places in self._spellings(name).values() for place in places)

    def closest(self, name: str) -> list[int]:
        """Find it as it is spelt, or else as it looks, or else as `like` does."""
        if exact := self._by_key.get(canonical(name), {}).get(name):
            return exact
        same = [places for other, places in self._spellings(name).items() if appearance(other) == appearance(name)]
        return same[0] if len(same) == 1 else self.like(name)

    def _spellings(self, name: str) -> dict[str, list[int]]:
        marks, spellings = _MARKS.findall(name), self._by_key.get(canonical(name), {})
        return {s: spellings[s] for s in spellings if (own := _MARKS.findall(s)) == marks or len(own) != len(marks)}
