"""Saves conversations, as clients sent them, in the form that `hotzone replay` reads."""

import json
import logging
import secrets
import tempfile
import threading
import time
from pathlib import Path

from hotzone.compression.openai_format import write_message
from hotzone.server.cache.hashing import Scope
from hotzone.server.cache.tiers.files import write_whole
from hotzone.server.chat.service import Finished

log = logging.getLogger("hotzone")

_OPEN_FILES = 4096


class SessionRecorder:
    """A file grows for as long as requests go on from its last one. An edit or a branch starts another."""

    def __init__(self, folder: Path) -> None:
        """Raises OSError if the folder cannot be written."""
        self._folder = folder.expanduser()
        self._by_last_request: dict[tuple[Scope, bytes], Path] = {}
        self._lock = threading.Lock()
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise OSError(f"cannot record to {folder}: {error.strerror}") from error

    def __call__(self, finished: Finished) -> None:
        request, files = finished.turn.request, self._by_last_request
        names = [(request.scope, prefix) for prefix in finished.turn.outline.prefixes]
        with self._lock:
            file = next((files.pop(name) for name in reversed(names) if name in files), None)
        file = file or self._folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.json"
        messages = [write_message(message) for message in (*request.conversation.messages, finished.reply)]
        if request.ending == "open":  # the reply goes on from the last message
            begun = messages.pop(-2)["content"]
            messages[-1]["content"] = begun + finished.reply.content
        session = {"messages": messages, "tools": request.conversation.tools}
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Someone may have deleted it.
            write_whole(file, json.dumps(session, ensure_ascii=False).encode(errors="replace"))
        except OSError as error:
            log.warning("Cannot record a conversation: %s", error)
        with self._lock:
            files[names[-1]] = file
            if len(files) > _OPEN_FILES:
                del files[next(iter(files))]
