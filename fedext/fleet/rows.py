"""What the tables of speeds, links and availability share: checked numbers, and which row a device gets."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedext.core import draws
from fedext.core.errors import SettingError
from fedext.tables import Table, canonical

NAME_COLUMNS = ("device", "name", "device_id", "client", "client_id", "user", "id")


def name_column(table: Table) -> int | None:
    return next((columns[0] for columns in map(table.matches, NAME_COLUMNS) if columns), None)


def amounts(table: Table, column: int, allow_zero: bool = False, allow_inf: bool = False) -> NDArray[np.float64]:
    """Check a whole column, so that a fault is reported whichever rows a seed draws."""
    values = table.numbers(column)
    wrong = (values < 0 if allow_zero else values <= 0) | (np.isinf(values) & (not allow_inf))
    if wrong.any():
        row = int(wrong.argmax())
        kind = f"{'' if allow_inf else 'finite '}number {'of at least' if allow_zero else 'above'} 0"
        raise table.error(row, f"{table.names[column]} must be a {kind}, not {values[row]:g}.")
    return values


def refuse_slips(table: Table, optional: Sequence[str], others: Sequence[str]) -> None:
    """Unknown columns are ignored, which must not happen to an optional one that is mistyped."""
    for name in optional:
        if not table.matches(name) and (near := table.nearest(name, taken=[*optional, *others])):
            raise table.error(None, f"is {near!r} meant to be {name}? Rename it.")


def draw(population: int, size: int, seed: int, purpose: str) -> list[int]:
    """Draw rows, none again before all have been drawn. A smaller draw is the start of a larger one."""
    generator = np.random.RandomState(draws.derive_seed(seed, purpose) % 2**32)  # its stream is fixed for good
    rounds = -(-size // population)
    chosen: list[int] = np.concatenate([generator.permutation(population) for _ in range(rounds)])[:size].tolist()
    return chosen


def places_of(names: Sequence[str], entries: Sequence[str]) -> list[int]:
    """Find each name among the entries, if need be in another case or spacing. One that is not there gets -1."""
    exact = {entry: place for place, entry in enumerate(entries)}
    loose = {canonical(entry): place for entry, place in exact.items() if entry}
    return [exact.get(name, loose.get(canonical(name), -1)) for name in names]


def assign(
    table: Table, entries: Sequence[str] | int, names: Sequence[str] | None, size: int, seed: int, purpose: str
) -> list[int]:
    """Give each of a fleet's devices one of a table's entries, which come as their names or as their number.

    They are matched by name if they share any, in order if they are equally many, and otherwise drawn.
    """
    if names is not None and not isinstance(entries, int):
        places = places_of(names, entries)
        if max(places) >= 0:
            if -1 in places:
                missing = names[places.index(-1)]
                raise SettingError(
                    f"{table.path} names some of the fleet's devices, but not {missing!r}. "
                    "Add it, or remove the names from the fleet's file to have rows drawn."
                )
            return places
    count = entries if isinstance(entries, int) else len(entries)
    return list(range(size)) if count == size else draw(count, size, seed, purpose)
