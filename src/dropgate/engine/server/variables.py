"""The variables of this process's environment that reach vLLM and may change what it answers."""

import re

from dropgate.runtime.processes import child_environment

SHAPING = re.compile(r"VLLM_\w+|NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
HARMLESS = re.compile(
    r"VLLM_(API_KEY|HOST_IP|PORT|RPC_BASE_PATH|NO_USAGE_STATS|DO_NOT_TRACK|USAGE_\w+|CONFIGURE_LOGGING|LOG(GING)?_\w+"
    r"|CPU_(KVCACHE_SPACE|OMP_THREADS_BIND|NUM_OF_RESERVED_CPU)|(CACHE|CONFIG)_ROOT|ASSETS_CACHE|\w+_CACHE_DIR"
    r"|\w+_TIMEOUT(_\w+)?)"
)
"""Any other counts, so that a later release's new switch does."""


def shaping_variables() -> dict[str, str]:
    passed = sorted(child_environment().items())
    return {n: v for n, v in passed if SHAPING.fullmatch(n) and not HARMLESS.fullmatch(n)}
