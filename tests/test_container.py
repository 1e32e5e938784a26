"""The Dockerfile, built for real with buildah on a base from debootstrap, and what the Compose file promises."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.command import ROOT

INHERITED = ("/etc/apt/apt.conf.d", "/etc/pip.conf", "/etc/uv", "/usr/local/share/ca-certificates")
"""How this machine reaches its package indexes, for the base image."""


def test_compose_listens_on_loopback_and_holds_no_secret():
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert len(ports) == 2 and all(port.startswith("${DROPGATE_BIND:-127.0.0.1}:") for port in ports)
    settings = [pair for service in services.values() for pair in service["environment"].items()]
    secrets = [value for name, value in settings if any(word in name for word in ("PASSWORD", "TOKEN", "AUTH"))]
    assert secrets and all(value.startswith("${") for value in secrets)


@pytest.mark.slow
@pytest.mark.long
def test_the_image_builds_and_its_doctor_runs_as_an_ordinary_user(tmp_path):
    if os.geteuid() or not all(map(shutil.which, ("buildah", "debootstrap"))):
        pytest.skip("it needs root, buildah and debootstrap")

    def call(*words):
        result = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"BUILDAH_ISOLATION": "chroot"})
        assert result.returncode == 0, result.stdout[-1500:] + result.stderr[-1500:]
        return result.stdout.strip()

    buildah, base = ("buildah", "--storage-driver=vfs", f"--root={tmp_path}/images"), tmp_path / "base"
    call("debootstrap", "--variant=minbase", "--include=ca-certificates", "bookworm", base)
    for path in (Path(name) for name in INHERITED if Path(name).exists()):
        call("cp", "-rL", "--parents", path, base)
    call("chroot", base, "update-ca-certificates")
    index = [f"--env={name}={value}" for name, value in os.environ.items() if name.startswith(("PIP_INDEX", "UV_"))]
    container = call(*buildah, "from", "scratch")
    call(*buildah, "add", container, base, "/")
    call(*buildah, "config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", "--env=UV_NATIVE_TLS=1", *index, container)
    call(*buildah, "commit", container, "base")
    call(*buildah, "build", "--build-arg=BASE=localhost/base", "--tag=dropgate", ROOT)
    container = call(*buildah, "from", "localhost/dropgate")
    assert call(*buildah, "run", container, "id", "-u") == "1000"
    assert json.loads(call(*buildah, "run", container, "dropgate", "doctor", "--json"))["gpu"] == "cpu"
    shutil.rmtree(tmp_path / "images")
