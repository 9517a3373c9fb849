"""The JSON object in which some clients wrap a command's output, as in `{"returncode": 0, "output": "..."}`."""

import json
import re
from typing import NamedTuple

from hotzone.compression.text.json_text import STRING

_OUTPUT = re.compile(rf'"(?:output|stdout)"\s*:\s*({STRING})')
_STATUS = re.compile(r'"(?:returncode|return_code|exit_code|exitCode|interrupted)"\s*:')


class Wrapper(NamedTuple):
    before: str
    after: str
    ascii_only: bool

    def around(self, output: str) -> str:
        return self.before + json.dumps(output, ensure_ascii=self.ascii_only) + self.after


def unwrap(text: str) -> tuple[str, Wrapper | None]:
    """The output and its wrapper, if wrapping the one in the other gives the text back. Otherwise, the text."""
    if text.startswith("{") and (field := _OUTPUT.search(text)):
        wrapper = Wrapper(text[: field.start(1)], text[field.end(1) :], field[1].isascii())
        if _STATUS.search(wrapper.before + wrapper.after):
            try:
                json.loads(wrapper.around(""))
                output: str = json.loads(field[1])
                output.encode()  # half an emoji would stop the tokenizer that counts the output
            except (ValueError, RecursionError):
                return text, None
            if wrapper.around(output) == text:
                return output, wrapper
    return text, None
