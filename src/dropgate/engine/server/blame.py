"""What a failed boot means, from its log and from all else that a run knows."""

import json
from collections.abc import Callable
from pathlib import Path

from dropgate.checkpoint.metadata import read_folder
from dropgate.config.flags import Flags
from dropgate.engine.candidate import Candidate
from dropgate.engine.diagnosis.causes import AGAIN
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.engine.diagnosis.root_cause import RootCause
from dropgate.engine.server.process import Launch, Server
from dropgate.errors import InfrastructureError, InputError, TransientError
from dropgate.findings import Finding, block, hold
from dropgate.runtime import progress
from dropgate.runtime.values import GIB

KNOWN_GOOD = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def known_good(beside: Launch, folder: Path) -> Launch:
    """A tiny Llama with random weights, on the same engine and GPUs. It needs no download."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(KNOWN_GOOD))
    flags = Flags.of(load_format="dummy", skip_tokenizer_init=True, max_model_len=256, kv_cache_memory_bytes=GIB // 8)
    candidate = Candidate(model="known good", digest="known good", engine=beside.candidate.engine, flags=flags)
    gpus = min(beside.placement.count("--tensor-parallel-size") or 1, 2)
    placement = Flags.of(tensor_parallel_size=gpus, enforce_eager="--enforce-eager" in beside.placement)
    return Launch(candidate, read_folder(folder), beside.machine, placement, None)


def known_good_boots(beside: Launch, folder: Path) -> bool:
    progress.say("Booting a known good model, to see whether the fault is this host's.")
    server = Server(known_good(beside, folder / ".known-good"), folder / "known_good_engine.log")
    try:
        return isinstance(server.wait_until_ready(), BootFigures)
    finally:
        server.stop()


def weigh(cause: RootCause, launch: Launch, host_works: Callable[[], bool]) -> RootCause:
    """`host_works` may take a boot, so it is asked only where its answer can change the cause."""

    def instead(fault: str, fix: str) -> RootCause:
        return cause.model_copy(update={"fault": fault, "fix": fix})

    if cause.fault == "model" and cause.topic == "structure" and launch.dry_loaded:
        return instead("unknown", "The same vLLM loaded it in a dry boot, so the model is not at fault.")
    if cause.fault not in ("unknown", "card"):
        return cause
    if not host_works():
        return instead("host", "A known good model does not boot here either; run `dropgate doctor --boot`.")
    whole = (launch.placement.count("--tensor-parallel-size") or 1) == 1 and not launch.companions
    if cause.in_loader and whole and not launch.dry_loaded:
        return instead("model", AGAIN)
    return cause if cause.fault == "card" else instead("unknown", "A known good model boots here.")


def finding_for(cause: RootCause, launch: Launch, log_name: str) -> Finding:
    """Raises where the cause says nothing of the candidate."""
    fix = f"{cause.fix} See {log_name} in the run.".strip()
    if cause.topic == "usage":
        raise InputError(f"vLLM refused its flags: {cause.text}")
    if cause.fault == "flags":
        return hold("boot-failed", f"vLLM does not start with these settings: {cause.text}", fix, halts=True)
    if cause.fault == "card":
        return block("boot-failed", f"{launch.machine.gpu} cannot run this candidate: {cause.text}", fix)
    if cause.fault != "model":
        raise (TransientError if cause.port_taken else InfrastructureError)(f"vLLM did not start: {cause.text}", fix)
    if launch.candidate.conversion:  # Its source may be sound.
        raise InfrastructureError(f"{launch.candidate.engine} cannot load the conversion: {cause.text}", fix)
    return block("boot-failed", f"vLLM cannot load this candidate: {cause.text}", fix)
