"""The checks on what the real llm-compressor and transformers save, and against vLLM's own reading of templates."""

import json
import shutil
import subprocess

import jinja2
import pytest

from dropgate.config.site import EngineChoice
from dropgate.conversion.converter import CONVERTER, pins
from dropgate.engine.install.environment import choose_engine, ensure_environment
from dropgate.runtime import environments
from dropgate.runtime.processes import child_environment
from dropgate.template.feed import content_format
from tests.support.checking import checked
from tests.support.command import ROOT, codes
from tests.support.templates import LOOPS, QUIRKS
from tests.support.tiny import Tiny

pytestmark = pytest.mark.slow
DETECT = """
import json, sys
from vllm.renderers.hf import _detect_content_format as detect
print(json.dumps([detect(text, default="string") for text in json.load(sys.stdin)]))
"""


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    folder, python = tmp_path_factory.mktemp("releases"), environments.ensure(CONVERTER, pins())
    command = [python, "-P", ROOT / "tests/support/make_releases.py", Tiny(folder / "source").folder, folder / "made"]
    done = subprocess.run(command, env=child_environment({}), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder / "made"


def test_none_is_blocked_or_held(releases):
    found = {
        path.name: [f.message for f in checked(path) if f.severity in ("block", "hold")] for path in releases.iterdir()
    }
    assert len(found) == 27 and {name: messages for name, messages in found.items() if messages} == {}


def renamed(folder, old, new):
    data = (path := folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    assert old.encode() in data[8:end]
    header = data[8:end].replace(old.encode(), new.encode())
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("qwen3_5 False", "model.visual.", "model.language_model.visual."),
        ("qwen3_vl False", "model.language_model.", "model."),
        ("gemma3 False", "model.language_model.", "model.language_model.model."),
        ("FP8", '"model.', '"_orig_mod.model.'),
    ],
)
def test_names_that_the_loader_cannot_map(releases, tmp_path, name, old, new):
    renamed(folder := shutil.copytree(releases / name, tmp_path / "copy"), old, new)
    assert "unmapped-tensors" in codes(checked(folder), "block")


def test_a_processor_may_stand_in_either_file_and_for_text_alone_the_boot_decides(releases, tmp_path):
    folder = shutil.copytree(releases / "qwen3_vl True", tmp_path / "copy")
    (folder / "preprocessor_config.json").unlink()
    assert (codes(checked(folder), "block"), codes(checked(folder, "--language-model-only"), "block")) == (
        {"no-processor"},
        set(),
    )
    (folder / "processor_config.json").write_text('{"image_processor": {}}')
    assert not codes(checked(folder), "block")


@pytest.mark.long
@pytest.mark.parametrize("on_cpu", [True, False])
def test_the_content_format_is_the_one_that_this_vllm_detects(on_cpu):
    engine, templates = choose_engine(EngineChoice(), on_cpu=on_cpu), [*QUIRKS.values(), *LOOPS]
    templates = [text for text in templates if "{% generation" not in text]
    done = subprocess.run(
        [ensure_environment(engine), "-c", DETECT], input=json.dumps(templates), capture_output=True, text=True
    )
    assert json.loads(done.stdout.splitlines()[-1]) == [
        content_format(jinja2.Environment().parse(text), engine.release) for text in templates
    ]
