"""Real vLLM is the oracle: it boots a tiny model of each family, and must log what the plan and a dry boot say."""

import json
import re
from pathlib import Path

import pytest

from dropgate import paths
from dropgate.checkpoint.metadata import read_folder
from dropgate.config.catalogue import GpuSpec
from dropgate.config.flags import Flags
from dropgate.config.site import EngineChoice
from dropgate.engine.diagnosis.log import boot_figures
from dropgate.engine.dry_boot import Question, dry_boot
from dropgate.engine.install.environment import choose_engine, ensure_environment
from dropgate.fit.plan import make_plan
from dropgate.fit.releases import Release
from dropgate.fit.setup import Model, Setup
from dropgate.runtime.processes import Child, child_environment
from tests.support.families import CONFIGS

pytestmark = [pytest.mark.slow, pytest.mark.long]
ENGINE = choose_engine(EngineChoice(), on_cpu=True)
OPTIONS = {"dtype": "bfloat16", "max_model_len": 4000, "max_num_batched_tokens": 256, "max_num_seqs": 4}
OPTIONS["kv_cache_memory_bytes"] = 2**27


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("oracle")


@pytest.fixture(scope="module")
def logs(root):
    for family, config in CONFIGS.items():
        (root / "models" / family).mkdir(parents=True)
        (root / "models" / family / "config.json").write_text(json.dumps(config))
    settings = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    settings |= {"HF_HUB_OFFLINE": "1", "VLLM_CACHE_ROOT": str(paths.cache("vllm")), "TORCHDYNAMO_DISABLE": "1"}
    script = Path(__file__).parent / "support" / "oracle.py"
    command = [ensure_environment(ENGINE), "-P", script, root / "models", json.dumps(OPTIONS)]
    with Child(command, env=child_environment(settings), log=root / "log") as oracle:
        assert oracle.wait(1200) == 0, oracle.output()
    return {family: (root / "models" / family / "log").read_text() for family in CONFIGS}


@pytest.mark.parametrize("family", CONFIGS)
def test_vllm_logs_the_planned_tokens_and_holds_the_planned_weights(logs, family):
    # On a CPU with AVX-512 BF16, vLLM sets this flag by itself.
    flags = Flags.of(**OPTIONS, mamba_ssm_cache_dtype="float32" if "Reset SSM cache type" in logs[family] else None)
    model = Model.read({"config.json": CONFIGS[family]}, {}, flags)
    plan = make_plan(Setup(model, "cpu", GpuSpec(memory_gib=16, compute_capability=0), Release(ENGINE.release), flags))
    weighed = re.search(r"weight bytes: (\d+)", logs[family])
    assert weighed, logs[family][-1500:]
    logged = boot_figures(logs[family])
    assert (plan.kv_tokens, plan.max_concurrency) == (logged.kv_tokens, logged.max_concurrency)
    assert plan.weights_gib * 2**30 == pytest.approx(int(weighed[1]), rel=0.01)


def test_a_dry_boot_gives_what_the_real_one_logs(logs, root):
    cpu, flags = GpuSpec(memory_gib=16, compute_capability=0), Flags.of(**OPTIONS, enforce_eager=True)
    asked = [Question(read_folder(root / "models" / family), flags) for family in CONFIGS]
    for family, answer in zip(CONFIGS, dry_boot(ENGINE, "cpu", cpu, *asked), strict=True):
        assert answer.measured, (family, answer.failure)
        plan = make_plan(Setup(Model.typical(), "cpu", cpu, Release(ENGINE.release), flags, measured=answer.measured))
        logged, weighed = boot_figures(logs[family]), int(re.search(r"weight bytes: (\d+)", logs[family])[1])
        assert (plan.kv_tokens, plan.max_concurrency) == (logged.kv_tokens, logged.max_concurrency), family
        assert plan.weights_gib * 2**30 == pytest.approx(weighed, rel=0.01), family
