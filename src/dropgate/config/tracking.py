"""Where MLflow is."""

import os

from dropgate import paths
from dropgate.credentials import bare_address, redact
from dropgate.errors import InputError

UI_PORT = 5000


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or _embedded_uri()


def is_embedded() -> bool:
    return tracking_uri() == _embedded_uri()


def _embedded_uri() -> str:
    return f"sqlite:///{paths.home() / 'mlflow.db'}"


def has_records() -> bool:
    """Opening the embedded store would make it."""
    return not is_embedded() or (paths.home() / "mlflow.db").exists()


def has_own_server() -> bool:
    return tracking_uri().startswith(("http://", "https://"))


def is_shared() -> bool:
    """Other homes may use this MLflow."""
    return bool(os.environ.get("MLFLOW_TRACKING_URI"))


def ui_address(port: int = UI_PORT) -> str:
    """Without any password that the URI holds."""
    address = os.environ.get("DROPGATE_MLFLOW_URL") or tracking_uri()
    return bare_address(redact(address)).rstrip("/") if has_own_server() else f"http://127.0.0.1:{port}"


def check_shared() -> None:
    if not is_shared():
        raise InputError("A fleet needs one MLflow for all its hosts.", "Set MLFLOW_TRACKING_URI.")
