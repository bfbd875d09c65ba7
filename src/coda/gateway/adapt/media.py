"""Puts a note in the place of each image, recording or file that the model cannot take."""

import base64
import contextlib
import re
from collections import Counter
from collections.abc import Mapping

from coda.gateway.adapt.conversation import (
    Conversation,
    Json,
    kind_of,
    text_of,
)

MODALITIES = ("image", "audio", "video")
MODALITY_OF = {
    kind: modality
    for modality in MODALITIES
    for kind in (modality, f"{modality}_url", f"input_{modality}")
}
# vLLM takes none of these, whatever the model.
FILES = ("document", "file", "input_file", "search_result", "container_upload")
_NAMES = {"image": "An image", "audio": "An audio recording", "video": "A video"}
_DATA_URL = re.compile(r"data:([\w.+/-]+)[^,]{0,100};base64,")
_LINK = re.compile(r"(https?|file)://", re.IGNORECASE)
_TEXT_TYPE = re.compile(r"text/|.*\b(json|xml|yaml|toml|javascript)$")


def has_images(conversation: Conversation) -> bool:
    return any(_modality(part) == "image" for _, part in conversation.unusual_parts)


def replace(conversation: Conversation, limits: Mapping[str, int], *, keeps_links: bool) -> bool:
    """`limits` has the most items that a prompt may hold, for each modality with a known limit.

    The first items stay and later ones go, so that a new item never changes the earlier prompt.
    """
    counts: Counter[str] = Counter()
    has_changed = False
    for holder, part in conversation.unusual_parts:
        if (modality := _modality(part)) and not keeps_links and (link := _link(part)):
            text = (
                f"[{_NAMES[modality]} was left out here, because it could not be fetched: {link}]"
            )
        elif modality:
            counts[modality] += 1
            if counts[modality] <= limits.get(modality, counts[modality]):
                continue
            text = f"[{_NAMES[modality]} was left out here, because this model cannot take it.]"
        elif kind_of(part) in FILES:
            text = _file_as_text(part)
        else:
            continue
        conversation.substitute(holder, part, text)
        has_changed = True
    return has_changed


def _modality(part: Json) -> str | None:
    # vLLM also takes a part with no type, such as {"image_url": ...}.
    kinds = [kind_of(part)] if "type" in part else part
    return next((MODALITY_OF[kind] for kind in kinds if kind in MODALITY_OF), None)


def _link(part: Json) -> str | None:
    """The address from which the worker would fetch the part, if it is not inline."""
    for value in part.values():
        url = value.get("url") if isinstance(value, dict) else value
        if isinstance(url, str) and _LINK.match(url):
            return url[:200]
    return None


def _file_as_text(part: Json) -> str:
    """The text of a file that is text, and for any other a note."""
    inner = part.get("file") or part.get("source")
    fields = part | inner if isinstance(inner, dict) else part
    name = fields.get("filename") or fields.get("title")
    media_type, data = fields.get("media_type"), fields.get("file_data") or fields.get("data")
    text = text_of(fields.get("content"))
    if isinstance(data, str):
        if match := _DATA_URL.match(data):
            media_type, data = match[1], data[match.end() :]
        if fields.get("type") == "text":
            text = data
        elif isinstance(media_type, str) and _TEXT_TYPE.match(media_type):
            with contextlib.suppress(ValueError):
                text = base64.b64decode(data).decode("utf-8-sig")
    about = (name, media_type, inner, fields.get("url"), fields.get("file_url"))
    details = ", ".join(detail[:200] for detail in about if isinstance(detail, str))
    label = f"A file ({details})" if details else "A file"
    if text:
        return f"[{label} follows.]\n{text}"
    return (
        f"[{label} was left out here, because this model cannot take it. "
        "If you need its text, extract that with a tool, such as pdftotext for a PDF.]"
    )
