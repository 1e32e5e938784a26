"""A first site file, from this machine as it is."""

import json

from dropgate.config.site import Site, checked_name
from dropgate.errors import InputError
from dropgate.hardware.machine import this_machine

TEMPLATE = """\
# dropgate's site file. Every host uses the same one; docs/reference/configuration.md explains each key.
format: 1

hosts:
  {host}:
    role: bench  # Or production, or sandbox. A machine on its own is its own production.
{cards}
  # prod:
  #   role: production
  #   gpu: h100-nvl
  #   cards: 2
  #   link: nvlink
  #   window: 22:00-06:00 UTC  # Nothing runs on production outside it.
  #   free: systemctl stop dropgate-serve-{slot}
  #   restore: systemctl start dropgate-serve-{slot}

slots:
  {slot}:
    suite: standard  # Hours on a GPU, and too slow for a CPU, where smoke is the one to use.
    needs: {{chat: true}}  # Also context: 32K, tools, json_schema, reasoning and images.
    policy:
      approval: true  # A pass waits for `dropgate promote RUN`.
      # drop_points: 1.5  # The drop over the suite that a pass must rule out. A smaller suite needs more.
    # fallbacks: [--quantization fp8, {{min_context: 16K}}]

# watches:
#   - {{models: Qwen/Qwen3*, skip: ["*GGUF*", "*-Base"]}}

# notify:
#   webhook: $DROPGATE_WEBHOOK
{gpus}"""


def first_site(slot: str) -> str:
    machine = this_machine(Site())
    try:
        host, slot = checked_name(machine.name), checked_name(slot)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    cards, gpus, gpu = "    # It has no NVIDIA GPU, so models run on its CPU.", "", machine.gpu
    if not machine.spec.is_cpu:
        if gpu not in Site().catalogue().gpus:
            gpu, spec = "own-gpu", machine.spec
            figures = f"memory_gib: {spec.memory_gib:.2f}, compute_capability: {spec.compute_capability}"
            gpus = f"\ngpus:\n  {gpu}: {{{figures}, memory_origin: measured, names: [{json.dumps(machine.gpu)}]}}\n"
        cards = f"    gpu: {gpu}\n    cards: {machine.cards}\n    link: {'nvlink' if machine.nvlink else 'pcie'}"
    return TEMPLATE.format(host=host, slot=slot, cards=cards, gpus=gpus)
