import os
import shutil
from contextlib import closing

import pytest
from huggingface_hub import constants

from dropgate import paths
from dropgate.runtime.processes import NO_TELEMETRY
from tests.support import command
from tests.support.hub import Hub, use_own_cache
from tests.support.tiny import Tiny
from tests.support.warm import Warm, copying_empty_database

os.environ.update(NO_TELEMETRY, DROPGATE_PASS_ENV="FAKE_*,BOOT_*")  # The stand-in for vLLM reads these.
for variable in ("DROPGATE_SITE", "DROPGATE_HOST", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL"):
    os.environ.pop(variable, None)


def pytest_collection_modifyitems(items):
    """Two processes share the slow files, and end together only if the longest start first."""
    longest = "families triage fleet fleet_faults dry_boot rehearse invariants container search sight faults home "
    longest += (
        "fit_oracle review serve early_pass turns probes evaluate parity real_releases conversion daily sweep releases"
    )
    places = {f"test_{name}.py": place for place, name in enumerate(longest.split())}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture(scope="session", autouse=True)
def never_the_users_home(tmp_path_factory):
    """The cache is the tests' own too, but for its engines, so that two test processes do not wait for one GPU."""
    cache = tmp_path_factory.mktemp("cache")
    (cache / "engines").symlink_to(paths.cache("engines"))
    os.environ.update(DROPGATE_HOME=str(tmp_path_factory.mktemp("home")), DROPGATE_CACHE=str(cache))
    os.environ.update(OMP_WAIT_POLICY="PASSIVE", KMP_BLOCKTIME="0")


@pytest.fixture(scope="session", autouse=True)
def quick_starts(never_the_users_home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    with closing(Warm(folder, empty := folder / "empty.db")) as warm, pytest.MonkeyPatch.context() as patch:
        patch.setattr(command, "warm", warm)
        patch.setattr("dropgate.registry.connection.relocate", copying_empty_database(empty))
        yield


@pytest.fixture(autouse=True)
def home(request, tmp_path, monkeypatch):
    """Slow tests keep the user's engines, so that each is installed once."""
    monkeypatch.setenv("DROPGATE_HOME", str(tmp_path / "home"))
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("DROPGATE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def copy_home(home):
    """Makes this test's home a copy of one that a module's fixture built."""
    return lambda built: shutil.copytree(built, home, symlinks=True, dirs_exist_ok=True)


@pytest.fixture
def client(home):
    from dropgate.registry.store import Registry  # MLflow is imported only once its telemetry is off.

    return Registry().connection.client


@pytest.fixture
def site(home):
    return lambda text: (home / "site.yaml").write_text(text)


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path / "tiny")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """For this process, and for commands that it starts."""
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        use_own_cache(monkeypatch, tmp_path)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield server
        server.shutdown()


@pytest.fixture
def one_database(home, tmp_path_factory, monkeypatch):
    """Creating one takes seconds, so tests share it and each uses a slot of its own."""
    monkeypatch.setenv("DROPGATE_HOME", str(tmp_path_factory.getbasetemp() / "registry"))
    use_own_cache(monkeypatch, tmp_path_factory.getbasetemp())
