"""How the parts of a run hand their state to a checkpoint, and take it back."""

from collections.abc import Mapping
from typing import Any, ClassVar


class Resumable:
    """`_saved` names the attributes that change during a run. Each holds plain data, or another `Resumable`.

    Those names and the data's field names are the checkpoint's format, so a rename needs a migration.
    """

    _saved: ClassVar[tuple[str, ...]] = ()

    def snapshot(self) -> dict[str, Any]:
        """Return the state itself, not a copy."""
        values = {name.lstrip("_"): getattr(self, name) for name in self._saved}
        return {name: value.snapshot() if isinstance(value, Resumable) else value for name, value in values.items()}

    def restore(self, saved: Mapping[str, Any]) -> None:
        for name in self._saved:
            if isinstance(part := getattr(self, name), Resumable):
                part.restore(saved[name.lstrip("_")])
            else:
                setattr(self, name, saved[name.lstrip("_")])
