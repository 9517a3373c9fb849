"""Run as a script, it fails unless this Python has all that the check needs. It imports none of it, which is slow."""

import re
import sys
from importlib import metadata

_OLDEST = {"torch": (2, 11), "transformers": (5, 17), "triton": (3, 6), "psutil": (0, 0), "rich": (0, 0)}


def _version(package: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in re.findall(r"\d+", metadata.version(package))[:2])
    except metadata.PackageNotFoundError:
        return ()


if __name__ == "__main__":
    sys.exit(sys.version_info < (3, 12) or any(_version(package) < oldest for package, oldest in _OLDEST.items()))
