"""The text in content parts that are not of a text type: documents, text files, search results and the like."""

import base64
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

_DATA_URL = re.compile(r"data:([^,]{0,200}),")


def text_of(kind: str, fields: Mapping[str, Any]) -> str | None:
    """What a text model can be given for a part of that type, or None if it holds no text."""
    match kind, fields:
        case "document", {"source": {"type": "text", "data": str(text)}}:
            return _headed(text, fields.get("title"), fields.get("context"))
        case "document", {"source": {"type": "content", "content": content}}:
            return _headed(_joined(content), fields.get("title"), fields.get("context"))
        case "search_result", {"content": content}:
            return _headed(_joined(content), fields.get("title"), fields.get("source"))
        case ("file", {"file": {"file_data": str()} as file}) | ("input_file", {"file_data": str()} as file):
            decoded = _decoded(file["file_data"])
            return None if decoded is None else _headed(decoded, file.get("filename"))
        case "tool_reference", {"tool_name": str(name)}:
            return f"[The tool {name} is available]"
    return None


def note_for(kind: str) -> str:
    """Tells the model that a part of that type was there."""
    return f"[{re.sub(r'^(?:input|output)_|_url$', '', kind[:40])} omitted: this model reads only text]"


def _headed(text: str, *headings: object) -> str:
    return "\n".join([*(heading for heading in headings if heading and isinstance(heading, str)), text])


def _joined(content: object) -> str:
    def text(block: object) -> str:
        match block:
            case str(own) | {"text": str(own)}:
                return own
            case {"type": str(kind)}:
                return note_for(kind)
        return note_for("content")

    return "\n".join(map(text, content if isinstance(content, list) else [content]))


def _decoded(data: str) -> str | None:
    """The data is a data URL or plain base64. Its bytes decide, because clients often state a wrong media type."""
    url = _DATA_URL.match(data)
    payload = data[url.end() :] if url else data
    try:
        text = (
            unquote(payload, errors="strict")
            if url and "base64" not in url[1]
            else base64.b64decode(payload).decode("utf-8-sig")
        )
    except ValueError:
        return None
    return None if "\0" in text or text.startswith("%PDF-") else text
