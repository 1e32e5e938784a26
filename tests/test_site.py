import pytest

from dropgate import InputError, paths
from dropgate.config.site import load_site
from dropgate.config.units import parse_count
from tests.support.jobs import job_for

CLEAN = """\
hosts:
  prod: {role: production, gpu: h100-nvl, cards: 2, link: nvlink}
slots:
  chat:
    host: prod
    needs: {context: 32000, tools: true}
    vllm_args: [--kv-cache-dtype, fp8]
"""


def test_with_no_file_there_is_one_slot_with_the_smoke_suite():
    assert {name: slot.suite for name, slot in load_site().slots.items()} == {"default": "smoke"}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("slots:", "\n\nSlots:").replace("vllm_args", "VLLM-Args").replace("nvlink", "NVLink").encode(),
        CLEAN.replace("32000", "32k").replace("true", "yes").encode(),
        CLEAN.replace("32000", '"32,000"').replace("[--kv-cache-dtype, fp8]", "--kv_cache_dtype=fp8").encode(),
        (CLEAN + "    waive:\n").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(home, site, saved):
    site(CLEAN)
    clean = load_site()
    (home / "site.yaml").write_bytes(saved)
    assert load_site() == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("needs", "neesd", r"line 6: slots.chat: unknown key 'neesd'. Did you mean needs\?"),
        ("role: production", "role: ", "line 2: .*'role' has no value"),
        (CLEAN, "\n", "is empty"),
        ("32000", "long", "line 6: .*'long' is not a whole number"),
        ("role: production", "role: prod", "line 2: .*'bench', 'production' or 'sandbox'"),
        ("host: prod", "host: prdo", "unknown host 'prdo'"),
        ("h100-nvl", "h900", "no GPU 'h900'"),
        ("    host: prod", "    host:\xa0prod", "Line 5 has a no-break space"),
        ("    host: prod", "\thost: prod", "line 5: .*Indent with spaces"),
        ("    host: prod", "    host: prod\n    host: prod", "line 6: 'host' is given twice"),
        ("--kv-cache-dtype, fp8", "--trust-remote-code", "line 7: .*allow.remote_code"),
        ("cards: 2", "vllm_args: --dtype=half", "belongs in a slot"),
        ("    host: prod", "    waive: {regression: we like it}", "cannot be waived"),
        ("slots:", "format: 2\nslots:", "line 3: format"),
        ("slots:", "allow: {remote_code: [org/name]}\nslots:", "needs its full commit"),
        ("slots:", "a: &a [*a]\nslots:", "not valid YAML"),
    ],
)
def test_a_mistake_is_named_with_its_line(site, old, new, message):
    site(CLEAN.replace(old, new))
    with pytest.raises(InputError, match=message):
        load_site()


@pytest.mark.parametrize(("text", "count"), [("32k", 32000), ("32K", 32768), ("1.5k", 1500), ("1M", 2**20), (7, 7)])
def test_counts_mean_what_they_mean_to_vllm(text, count):
    assert parse_count(text) == count


def test_the_example_site_is_valid(monkeypatch):
    monkeypatch.setenv("DROPGATE_SITE", str(paths.bundled("configs", "site.example.yaml")))
    assert job_for("a/b").suite_name == "standard"


def test_only_the_slots_own_suite_promotes(tmp_path, site, monkeypatch):
    (tmp_path / "mine.yaml").write_text("tasks: [smoke_arithmetic]")
    assert not job_for("a/b").held_back
    assert not job_for("a/b", suite="smoke").held_back
    assert "own suite" in job_for("a/b", suite=str(tmp_path / "mine.yaml")).held_back
    assert "dropgate promote" in job_for("a/b", promote=False).held_back
    site("hosts: {students: {role: sandbox}}")
    monkeypatch.setenv("DROPGATE_HOST", "students")
    assert "sandbox" in job_for("a/b").held_back
