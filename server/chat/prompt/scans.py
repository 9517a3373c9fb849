"""Makes a chat template's searches stop once they have found what they look for.

Plain Jinja has no `break`, so templates such as Gemma 4's set a flag and idle through the rest of the messages. They
do that for every message, which takes quadratic time.
"""

import re

from jinja2 import Environment, nodes

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_GUARDED_LOOP = re.compile(r"(\{%[-+]?\s*for\s[^%]*%\})(?=\s*\{%[-+]?\s*if\s+(?:not\s+)?(\w+\.\w+)\s*[-+]?%\})")


def with_early_exits(source: str) -> str:
    """A template that renders the same text. Raises TemplateSyntaxError."""
    # transformers' `generation` tag only marks a part of the text, so `with` can stand in for it here.
    parseable = _GENERATION_TAG.sub(r"\1\2with", source)
    tree = Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]).parse(parseable)
    flags: dict[int, set[str | None]] = {}
    for loop in tree.find_all(nodes.For):
        flags.setdefault(loop.lineno, set()).add(_idle_flag(loop))

    def with_exit(match: re.Match[str]) -> str:
        tag, flag = match.groups()
        is_idle = flags.get(source.count("\n", 0, match.start()) + 1) == {flag}
        return f"{tag}{{%- if {flag} -%}}{{%- break -%}}{{%- endif -%}}" if is_idle else tag

    return _GUARDED_LOOP.sub(with_exit, source)


def _idle_flag(loop: nodes.For) -> str | None:
    """The flag under which the loop's body does nothing at all. Nothing in the loop can then unset it."""
    if loop.else_ or loop.recursive:
        return None
    match loop.body:
        case [nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[])] | [nodes.If(test=flag, body=[])]:
            if isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name):
                own_names = {
                    name.name
                    for name in (loop.target, *loop.target.find_all(nodes.Name))
                    if isinstance(name, nodes.Name)
                }
                return None if flag.node.name in {"loop", *own_names} else f"{flag.node.name}.{flag.attr}"
    return None
