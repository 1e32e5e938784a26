"""A team's own conversations, for calibration, soaks and load tests."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dropgate import paths
from dropgate.config.files import open_text, suggest
from dropgate.config.rows import json_rows
from dropgate.errors import InputError
from dropgate.runtime.values import GIB

Conversation = list[dict[str, str]]
MAX_FILE_BYTES = 4 * GIB
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool")}


def read_conversations(path: Path | None, column: str | None = None) -> list[Conversation]:
    path = path or paths.bundled("quant", "calibration.jsonl")
    with open_text(path, limit_bytes=MAX_FILE_BYTES) as lines:
        found = [conversation_of(row, column, f"{path}, {place}") for place, row in json_rows(path, lines)]
    if not found:
        raise InputError(f"{path} holds no conversations.")
    return found


def conversation_of(row: Mapping[str, Any], column: str | None, where: str) -> Conversation:
    """OpenAI's messages, ShareGPT's conversations, or plain text as one user turn."""
    fields = {str(name).lower(): value for name, value in row.items()}
    names = [column.lower()] if column else ["messages", "conversations", "text", "prompt"]
    turns = next((fields[name] for name in names if fields.get(name)), None)
    if isinstance(turns, str):
        return [{"role": "user", "content": turns}]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(
            f"{where}: there is no text or list of turns under {' or '.join(names)}.", "Set calibration.column."
        )
    conversation = []
    for turn in turns:
        role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
        if not (isinstance(role, str) and isinstance(content, str)):
            raise InputError(f"{where}: every turn needs a role, and content that is text.")
        if role.strip().lower() not in ROLES:
            raise InputError(f"{where}: {role[:40]!r} is not a role.", suggest(role, set(ROLES.values())))
        conversation.append({"role": ROLES[role.strip().lower()], "content": content})
    return conversation
