"""Turns a request's `reasoning_effort` into the nearest setting that its template takes."""

import re
from collections.abc import Callable, Mapping
from typing import Any

type Variables = Mapping[str, Any]

SCALE = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL = ("low", "medium", "high")
_UNKNOWN = "zq7"


class Efforts:
    """The efforts that a template knows, each with the variables that ask for it."""

    def __init__(self, source: str, render: Callable[[Variables], str]) -> None:
        """`render` gives the prompt for some question under the variables, or nothing if the template refuses them."""
        self._settings: dict[str, Variables] = {}
        self._has_switch = "enable_thinking" in source
        if name := re.search(r"\breasoning_(effort|strength)\b", source):
            # A template that copies any word into the prompt does not say which of them its model was trained on.
            usual = _USUAL if _UNKNOWN in render({name[0]: _UNKNOWN}).lower() else ()
            named = (effort for effort in SCALE if effort in usual or re.search(f"""['"]{effort}['"]""", source))
            self._settings = {effort: {name[0]: effort} for effort in named if render({name[0]: effort})}
        elif flag := re.search(r"\b(low|medium)_effort\b", source):
            self._settings = {flag[1]: {flag[0]: True}, "high": {}}

    def translated(self, variables: Variables) -> Variables:
        """A value that is not on the scale, such as a number, is the template's own business."""
        effort, thinks = variables.get("reasoning_effort"), variables.get("enable_thinking")
        if effort is None and thinks is not None and not self._has_switch and "none" in self._settings:
            effort = "high" if thinks else "none"
        if effort not in SCALE or not self._settings:
            return variables
        asked = SCALE.index(effort)
        # Of two that are equally near the higher comes first, because too little thought costs more than too much.
        nearest = min(reversed(self._settings), key=lambda known: abs(SCALE.index(known) - asked))
        others = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        return {**self._settings[nearest], **others}
