"""Sets real agents up in an empty home, with the settings that `hotzone connect` prints."""

import os
from collections.abc import Mapping
from pathlib import Path

from hotzone.server.cli.connect import Client

_CODEX = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
# For each client: the command that starts a session, and the one that goes on with the last.
_COMMANDS = {
    Client.CODEX: (_CODEX, [*_CODEX, "resume", "--last"]),
    Client.OPENCODE: (["opencode", "run"], ["opencode", "run", "--continue"]),
    Client.PI: (["pi", "--print"], ["pi", "--print", "--continue"]),
}


class Agent:
    def __init__(self, client: Client, settings: Mapping[str, str], home: Path) -> None:
        """`settings` are by the place where they go: a file under `~/`, or the shell."""
        self._client, self._exports = client, ""
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
            "PI_OFFLINE": "1",
        }
        for place, text in settings.items():
            if place.startswith("~/"):
                (file := home / place.removeprefix("~/")).parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text)
            else:
                self._exports += text + "\n"

    def command(self, task: str, *, resume: bool = False) -> list[str]:
        return ["bash", "-c", self._exports + 'exec "$@"', "-", *_COMMANDS[self._client][resume], task]
