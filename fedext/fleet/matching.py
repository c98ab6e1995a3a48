"""A file of links or a trace is matched to a fleet by the first of these rules that applies:

1. **By name**, if the fleet came from a file of devices and the two files share a name. Every device must then be
   listed. Names match in any case, spacing and punctuation.
2. **In the file's order**, if it has as many devices as the fleet.
3. **Drawn by the seed**, none again before all have been. Devices that draw the same trace come and go together.

The names are in a column `device`, `name`, `device_id`, `client`, `client_id`, `user` or `id`. To be matched by name,
they may also be in any other column of texts, such as `hostname`, which in the fleet's file must all differ. A warning
says when both files have names and share none.

Under the first rule, a device with two different links is refused. Under the others each row counts as a device, with a
warning. A trace with two names that only look alike, such as `pi` and `Pi`, is refused unless the fleet has both.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

import numpy as np

from fedext.core import draws
from fedext.core.errors import SettingError
from fedext.fleet.columns import NAME_COLUMNS, log
from fedext.tables import Table
from fedext.tables.names import Names

T = TypeVar("T")


def naming_columns(table: Table) -> dict[int, bool]:
    """Return the columns that may name devices: first those with a usual header, as True, then any other of texts."""
    usual = {column: True for name in NAME_COLUMNS for column in table.matches(name)}
    others = (column for column in range(len(table.names)) if column not in usual and any(table.cells(column)))
    return usual | {column: False for column in others if not table.is_numeric(column)}


def shared_column(table: Table, names: Sequence[str]) -> int | None:
    """Return the column that has some of the fleet's names."""
    fleet = Names(filter(None, names))
    columns = naming_columns(table) if names else {}
    shared = next((column for column in columns if any(map(fleet.like, set(table.cells(column))))), None)
    if columns and shared is None:
        text = "%s has none of the fleet's names, such as %r, so its devices go in order, or are drawn."
        log.warning(text, table.path, names[0])
    return shared


def draw(population: int, size: int, seed: int, purpose: str) -> list[int]:
    """Draw rows, none again before all have been drawn. A smaller draw is the start of a larger one."""
    generator = np.random.RandomState(draws.derive_seed(seed, purpose) % 2**32)  # its stream is fixed for good
    rounds = -(-size // population)
    chosen: list[int] = np.concatenate([generator.permutation(population) for _ in range(rounds)])[:size].tolist()
    return chosen


def unmatched(count: int, size: int, seed: int, purpose: str) -> Sequence[int]:
    return range(size) if count == size else draw(count, size, seed, purpose)


def matched(table: Table, entries: Sequence[str], names: Sequence[str], make: Callable[[int], T]) -> list[T]:
    """Return for each name what `make` gives for its entry. Several entries for one name must all give the same."""
    index, exact = Names(entries), set(names)

    @cache
    def find(name: str) -> T:
        places = index.like(name)
        if not (places := [p for p in places if entries[p] == name or entries[p] not in exact] or places):
            raise SettingError(
                f"{table.path} names some of the fleet's devices, but not {name!r}. "
                "Add it, or remove the names from the fleet's file to have rows drawn."
            )
        first = make(places[0])
        for other in (entries[place] for place in places[1:] if make(place) != first):
            raise SettingError(f"{table.path} names a device twice, as {entries[places[0]]!r} and {other!r}. Keep one.")
        return first

    return list(map(find, names))
