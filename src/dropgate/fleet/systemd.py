"""systemd units for `worker` and each slot's `serve`, as this user runs them here."""

import getpass
import os
import sys
from pathlib import Path

from dropgate import paths
from dropgate.config.site import Site, site_path
from dropgate.credentials import holds_secret

CARRIED = (
    *("PATH", "DROPGATE_HOST", "DROPGATE_MLFLOW_URL", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "CUDA_VISIBLE_DEVICES", "CUDA_HOME", "DROPGATE_PASS_ENV"),
)
SECRETS = """\
# Read by dropgate's units. Addresses that hold a password belong here too.
#HF_TOKEN=
#DROPGATE_API_KEY=
#PREFECT_API_AUTH_STRING=
#MLFLOW_TRACKING_USERNAME=
#MLFLOW_TRACKING_PASSWORD=
"""
UNIT = """\
[Unit]
Description=dropgate {command}
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
User={user}
{environment}
EnvironmentFile=-{secrets}
ExecStart={python} -P -m dropgate {command}
Restart=always
RestartSec=10
# Only dropgate is told to stop, so that its engine can finish the requests that it has.
KillMode=mixed
TimeoutStopSec=90
LimitNOFILE=65536

[Install]
WantedBy=multi-user.target
"""


def write_units(site: Site) -> list[Path]:
    """Anyone can read a unit, so none holds a secret."""
    folder = paths.home("systemd")
    if not (secrets := folder / "secrets.env").exists():
        secrets.touch(0o600)
        secrets.write_text(SECRETS, encoding="utf-8")
    variables = {name: os.environ[name] for name in CARRIED if name in os.environ}
    variables = {name: value for name, value in variables.items() if not holds_secret(value)}
    variables |= {"DROPGATE_HOME": str(paths.home()), "DROPGATE_CACHE": str(paths.cache())}
    variables["DROPGATE_SITE"] = str(site_path())
    fields = {
        "user": getpass.getuser(),
        "environment": "\n".join(f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items()),
        "secrets": str(secrets).replace("%", "%%"),
        "python": _quoted(sys.executable),
    }
    units = {
        folder / f"dropgate-{command.replace(' ', '-')}.service": UNIT.format(command=command, **fields)
        for command in ("worker", *(f"serve {slot}" for slot in site.slots))
    }
    for path, text in units.items():
        paths.write_atomically(path, text)
    return list(units)


def _quoted(text: str) -> str:
    return '"' + text.translate(str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "%": "%%"})) + '"'
