"""A device may join while its key, `devices/NAME.pub`, is in the server's bundle. A running server follows that folder.

To add a device, run `fedext deploy init SERVER_BUNDLE NAME`. Its bundle appears in `new-devices` there. To shut one
out, delete its key. If you put the key back, the device may join again.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from fedext.core.errors import SettingError
from fedext.deploy import credentials
from fedext.deploy.bundles import ServerBundle
from fedext.deploy.control import Control
from fedext.runs.formats import listed


class Admission:
    """`node_ids` fixes the ids of devices by name, where the SuperLink's database is not kept."""

    def __init__(self, bundle: ServerBundle, node_ids: Mapping[str, int], say: Callable[[str], object]) -> None:
        self._bundle, self._node_ids, self._say = bundle, node_ids, say
        self._stamps = self._look()
        self._take(bundle.device_keys())
        if not self.keys:
            raise SettingError(f"{bundle.folder} knows no device. Add some with 'fedext deploy init'.")

    def open(self, control: Control) -> None:
        control.admit_only(self.keys)
        for name, node_id in self._node_ids.items():
            control.renumber(self.keys[name], node_id)

    def refresh(self, control: Control) -> None:
        """Parsing hundreds of keys is dear, so it waits until a file has changed."""
        if (stamps := self._look()) == self._stamps:
            return
        self._stamps = stamps
        keys = {}
        for name, path in self._bundle.key_files().items():
            try:
                keys[name] = credentials.public_key_in(path)
            except SettingError as error:  # it may still be being copied, and must not hold up another's removal
                self._say(str(error))
                if name in self.keys:
                    keys[name] = self.keys[name]
        before = self.keys
        self._take(keys)
        control.admit_only(keys)
        if added := [name for name in keys if keys[name] != before.get(name)]:
            self._say(f"Admitted: {listed(added)}.")
        if removed := [name for name in before if name not in keys]:
            self._say(f"Shut out: {listed(removed)}.")

    def absent(self, control: Control) -> list[str]:
        online = control.online()
        return [name for name, key in self.keys.items() if key not in online]

    def _take(self, keys: dict[str, bytes]) -> None:
        self.keys, self.fingerprints = keys, set(map(credentials.fingerprint, keys.values()))

    def _look(self) -> dict[str, tuple[int, ...]]:
        stamps: dict[str, tuple[int, ...]] = {}
        with suppress(FileNotFoundError), os.scandir(self._bundle.folder / "devices") as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    stamps[entry.name] = (status.st_ino, status.st_size, status.st_ctime_ns)
        return stamps
