"""The policies that a turn can be compressed under."""

from enum import StrEnum


class Mode(StrEnum):
    OFF = "off"
    CACHE = "cache"
    TOKEN = "token"
    AUTO = "auto"

    @property
    def elides(self) -> bool:
        return self in (Mode.TOKEN, Mode.AUTO)
