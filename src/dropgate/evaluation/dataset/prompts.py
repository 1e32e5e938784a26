"""The team's own prompts, for soaks and load tests."""

from pathlib import Path

from dropgate.config.conversations import Conversation, read_conversations
from dropgate.config.files import read_text
from dropgate.config.items.columns import ANSWER_NAMES, Naming
from dropgate.config.items.reader import read_team_items
from dropgate.config.messages import text_of
from dropgate.config.rows import MAX_DATA_BYTES
from dropgate.errors import InputError


def read_prompts(path: Path | None) -> list[Conversation]:
    """JSONL as for calibration, a CSV file as for items, or a text file's lines. With none, the built-in set."""
    suffix = path.suffix.lower() if path else ""
    if path and suffix == ".txt":
        texts = read_text(path, limit_bytes=MAX_DATA_BYTES).split("\n")
        conversations = [[{"role": "user", "content": text.strip()}] for text in texts if text.strip()]
    elif path and suffix in (".csv", ".tsv"):
        conversations = [
            [{"role": turn["role"], "content": text_of(turn)} for turn in item.messages]
            or [{"role": "user", "content": item.prompt}]
            for item in read_team_items(path, Naming(ignore=ANSWER_NAMES), needs_answer=False).items
        ]
    else:
        conversations = read_conversations(path)
    ends = [
        max((n + 1 for n, turn in enumerate(turns) if turn["role"] == "user"), default=0) for turns in conversations
    ]
    if not any(ends):
        raise InputError(f"{path} holds no prompts.")
    return [turns[:end] for turns, end in zip(conversations, ends, strict=True) if end]


def as_text(conversation: Conversation) -> str:
    return "\n\n".join(turn["content"] for turn in conversation)
