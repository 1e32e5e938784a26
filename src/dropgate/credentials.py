"""Keeps keys, and the passwords in addresses, out of all that is shown or stored."""

import os
import re

KEY_VARIABLES = (
    *("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "OPENAI_API_KEY", "DROPGATE_API_KEY"),
    *("PREFECT_API_KEY", "PREFECT_API_AUTH_STRING", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"),
)
ADDRESS_VARIABLES = ("PREFECT_API_URL", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "HF_ENDPOINT")
SHORTEST_KEY = 8
"""A shorter one, such as vLLM's customary EMPTY, is a word that other text holds too."""
LOGIN = re.compile(r"(?<=://)[^/\s]{1,2000}@")
KEY_IN_QUERY = re.compile(
    r"([?&][\w.-]{0,40}(?:token|key|secret|password|pwd|sig|signature|auth|credential)=)(?!\[token\])[^&\s'\"#]+",
    re.IGNORECASE,
)

_secrets: set[str] = set()


def keep_secret(key: str) -> None:
    """A server may repeat it in an error."""
    _secrets.add(key)


def redact(text: str) -> str:
    for key in (*(os.environ.get(name, "").strip() for name in KEY_VARIABLES), *_secrets):
        if len(key) >= SHORTEST_KEY:
            text = text.replace(key, "[token]")
    if "://" in text:
        # A password that was typed unescaped may hold a slash, so only its variable shows where it ends.
        for login in (re.search(r"://.*@", os.environ.get(name, "")) for name in ADDRESS_VARIABLES):
            text = text.replace(login[0], "://") if login else text
        text = LOGIN.sub("", text)
    return re.sub(r"\bhf_[A-Za-z0-9]{30,}", "[token]", KEY_IN_QUERY.sub(r"\1[token]", text))


def has_credentials(address: str) -> bool:
    return bool(LOGIN.search(address) or KEY_IN_QUERY.search(address))


def holds_secret(text: str) -> bool:
    return redact(text) != text


def bare_address(address: str) -> str:
    """With no user, password or query."""
    return re.sub(r"\?[^#]*", "", re.sub(r"(?<=://)[^/]*@", "", address))
