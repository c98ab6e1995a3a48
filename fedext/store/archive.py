"""A zip file of plain data: state.json, and the byte strings that it refers to."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from fedext.core.errors import FedextError, SettingError
from fedext.store.codec import Decoder, Encoder
from fedext.store.files import refuse_newer, replacing

_INDEX = "state.json"


def write_archive(path: Path, document: Mapping[str, Any], encoder: Encoder) -> None:
    """`document` is JSON with a `format`, and may hold what `encoder` has returned."""
    with replacing(path, durable=True) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_INDEX), json.dumps(document, allow_nan=False, separators=(",", ":")))
        for digest, data in encoder.blobs.items():
            archive.writestr(zipfile.ZipInfo(digest), data)


class Archive:
    def __init__(self, file: zipfile.ZipFile) -> None:
        # Nothing is written compressed, and so no small file can unpack to a huge one.
        if any(member.compress_type != zipfile.ZIP_STORED for member in file.infolist()):
            raise ValueError("it has been packed again")
        self.document: dict[str, Any] = json.loads(file.read(_INDEX))
        self._blob = cache(file.read)

    def decode(self, key: str, classes: Mapping[str, type]) -> Any:
        return Decoder(self._blob, classes).decode(self.document[key])


@contextmanager
def reading_archive(path: Path, format_version: int, advice: str) -> Iterator[Archive]:
    """Any error in the block is put down to the file. Zip's checksums find damage to the bytes."""
    try:
        with zipfile.ZipFile(path) as file:
            archive = Archive(file)
            refuse_newer(path, archive.document["format"], format_version)
            yield archive
    except (FedextError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise SettingError(f"{path} is damaged ({type(error).__name__}: {error}). {advice}") from error
