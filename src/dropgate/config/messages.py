"""An item's conversation, in OpenAI's form: turns, tools and images."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from dropgate.config.conversations import ROLES
from dropgate.config.files import open_text, suggest
from dropgate.config.rows import decoded, read_table
from dropgate.errors import InputError
from dropgate.runtime.values import MIB

MAX_IMAGE_BYTES = 20 * MIB
Turn = dict[str, Any]


def checked_turns(turns: object, folder: Path, where: str) -> list[Turn]:
    """As they were written, but for the spelling of roles, and for image files, which are put in."""
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise InputError(f"{where}: messages must be a list of turns, each with a role and content.")
    checked = []
    for turn in turns:
        role, content = str(turn.get("role")).strip().lower(), turn.get("content")
        if role not in ROLES:
            raise InputError(f"{where}: {role[:40]!r} is not a role.", suggest(role, set(ROLES.values())))
        if isinstance(content, list):
            content = [_part(part, folder, where) for part in content]
        elif not (isinstance(content, str) or (content is None and turn.get("tool_calls"))):
            raise InputError(f"{where}: a turn's content must be text, or a list of text and image_url parts.")
        checked.append(turn | {"role": ROLES[role], "content": content})
    if checked[-1]["role"] not in ("user", "tool"):
        fix = "End it with the user's turn or a tool's result, and give what is expected as the answer."
        raise InputError(f"{where}: the conversation ends with the {checked[-1]['role']}'s turn.", fix)
    return checked


def checked_tools(tools: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(tools, list) or not all(
        isinstance(t, dict) and isinstance(t.get("function"), dict) for t in tools
    ):
        raise InputError(f'{where}: tools must be a list of {{"type": "function", "function": {{...}}}}.')
    return tools


def text_of(turn: Mapping[str, Any]) -> str:
    content = turn.get("content") or ""
    text = content if isinstance(content, str) else "\n".join(part.get("text", "[image]") for part in content)
    return "\n".join([text] * bool(text) + [str(call) for call in turn.get("tool_calls") or ()])


def as_transcript(turns: Sequence[Mapping[str, Any]]) -> str:
    return "\n\n".join(f"{turn['role'].title()}:\n{text_of(turn)}" for turn in turns)


def has_image(turn: Mapping[str, Any]) -> bool:
    return isinstance(parts := turn.get("content"), list) and any("text" not in part for part in parts)


def image_part(image: Image.Image) -> dict[str, Any]:
    image.save(data := io.BytesIO(), "PNG")
    return {"type": "image_url", "image_url": {"url": _data_url("image/png", data.getvalue())}}


def image_files(items: Path) -> Iterator[Path]:
    """Those that a file of items names. What is wrong with it is said when it is used."""
    with suppress(InputError, TypeError, KeyError, AttributeError):
        with open_text(items) as lines:
            has_images = any("image_url" in line for line in lines)
        for row in read_table(items, ["messages"]).rows if has_images else ():
            lists = [value for value in map(decoded, row.cells.values()) if isinstance(value, list)]
            turns = [turn for value in lists for turn in value if isinstance(turn, dict)]
            parts = [part for turn in turns if has_image(turn) for part in turn["content"] if "text" not in part]
            yield from filter(None, (_file_of(_address(part), items.parent) for part in parts))


def _part(part: object, folder: Path, where: str) -> dict[str, Any]:
    if isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return part
    if not (isinstance(part, dict) and part.get("type") == "image_url" and isinstance(url := _address(part), str)):
        raise InputError(f"{where}: a part of a turn must be of the type text or image_url.")
    if path := _file_of(url, folder):
        url = _read_image(path, where)
    return part | {"image_url": (part["image_url"] if isinstance(part["image_url"], dict) else {}) | {"url": url}}


def _address(part: Mapping[str, Any]) -> Any:
    image = part.get("image_url")
    return image.get("url") if isinstance(image, dict) else image


def _file_of(url: str, folder: Path) -> Path | None:
    return None if url.startswith(("data:", "http://", "https://")) else folder / url.removeprefix("file://")


def _read_image(path: Path, where: str) -> str:
    try:
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise InputError(f"{where}: {path} is over {MAX_IMAGE_BYTES // MIB} MiB.", "Scale it down.")
        with Image.open(path) as image:
            return _data_url(image.get_format_mimetype() or "image/png", path.read_bytes())
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{where}: {path} cannot be read as an image ({getattr(error, 'strerror', 0) or error})."
        ) from None


def _data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
