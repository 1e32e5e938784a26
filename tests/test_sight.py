"""A slot that needs images, on a real vision model."""

import json

import pytest
from PIL import Image

from dropgate.config.messages import image_part
from dropgate.engine.client.api import Client
from dropgate.engine.server.bench import Bench
from dropgate.probes.sight import sees_images
from dropgate.probes.subject import Subject
from tests.support.command import codes, run_json
from tests.support.real import SMALL, staged

pytestmark = [pytest.mark.slow, pytest.mark.long]
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = """--mm-processor-kwargs '{"do_image_splitting": false}'"""


@pytest.fixture
def slot(site, home):
    tasks = [
        {"name": "smoke_arithmetic", "margin_points": 40},
        {"name": "image_reading", "when": "images", "items": 12, "margin_points": 40},
    ]
    (home / "suite.yaml").write_text(json.dumps({"tasks": tasks}))

    def write(images):
        site(json.dumps({"slots": {"default": {"suite": "suite.yaml", "needs": {"context": 2048, "images": images}}}}))

    return write


def test_a_seeing_model_replaces_one_that_takes_no_images(slot):
    slot(images=False)
    run_json("promote", run_json("triage", SMALL, code=0)["run_id"], code=0)  # It has no floor, so it waits.
    slot(images=True)
    outcome = run_json("triage", SEEING, f"--vllm-arg={ONE_TILE}", code=0)
    sums, pictures = outcome["tasks"]
    assert (sums["baseline_score"] > 0.5, pictures["baseline_score"], pictures["score"] > 0.7) == (True, None, True)
    assert "no-baseline" in codes(outcome, "warn")


def test_a_model_whose_images_do_not_reach_it_is_blocked(slot, tmp_path):
    class Blindfolded(Client):
        async def chat(self, messages, **options):
            grey = [image_part(Image.new("RGB", (224, 224), "grey")), messages[0]["content"][1]]
            return await super().chat([{"role": "user", "content": grey}], **options)

    slot(images=True)
    job, inspection, _, launch = staged(SEEING, vllm_args=[ONE_TILE])
    subject = Subject(launch.candidate, inspection.rendering, job.settings.slot.needs)
    with Bench(tmp_path) as bench:
        assert bench.boot(launch) is None
        assert codes(Blindfolded(bench.endpoint).run(lambda client: sees_images(client, subject))) == {"images-unseen"}
