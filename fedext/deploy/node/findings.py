"""One line of a device's check."""

from dataclasses import dataclass
from enum import Enum


class Grade(Enum):
    OK = "ok"
    WARNING = "warning"
    FAULT = "FAULT"


@dataclass(frozen=True)
class Finding:
    topic: str
    grade: Grade
    text: str
