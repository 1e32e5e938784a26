"""Where MLflow is."""

import os
import re

from dropgate import paths
from dropgate.errors import InputError

UI_PORT = 5000


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{paths.home() / 'mlflow.db'}"


def has_own_server() -> bool:
    return tracking_uri().startswith(("http://", "https://"))


def is_shared() -> bool:
    """Other homes may use this MLflow."""
    return bool(os.environ.get("MLFLOW_TRACKING_URI"))


def ui_address(port: int = UI_PORT) -> str:
    """Without any password that the URI holds."""
    address = os.environ.get("DROPGATE_MLFLOW_URL") or tracking_uri()
    return re.sub(r"//[^/@]+@", "//", address).rstrip("/") if has_own_server() else f"http://127.0.0.1:{port}"


def check_shared() -> None:
    if not is_shared():
        raise InputError("A fleet needs one MLflow for all its hosts.", "Set MLFLOW_TRACKING_URI.")
