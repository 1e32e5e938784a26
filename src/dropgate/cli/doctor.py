"""`dropgate doctor`."""

import json
import time
from typing import Annotated

import typer

from dropgate import paths
from dropgate.cli.options import AsJson, Verbose
from dropgate.cli.terminal import command, plain
from dropgate.cli.views import findings_view, table, tasks_view
from dropgate.findings import Verdict


def doctor(
    as_json: AsJson = False,
    verbose: Verbose = False,
    boot: Annotated[
        bool, typer.Option("--boot", help="Also run a small model on this host, and write a report.")
    ] = False,
    slot: Annotated[str | None, typer.Option(help="The slot whose engine --boot uses. Default: the first.")] = None,
) -> None:
    """Check the site file, this machine's GPUs and compilers, the services, the disks and the hub token."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.config.site import load_site
        from dropgate.doctor.host_check import examine
        from dropgate.engine.install.environment import choose_engine
        from dropgate.engine.install.toolchain import check_toolchain
        from dropgate.hardware.diagnosis import discrepancies
        from dropgate.hardware.machine import this_machine
        from dropgate.hardware.nvml import visible_devices

        site = load_site()
        machine, devices = this_machine(site), visible_devices()
        findings = [*discrepancies(site, machine, devices), *examine(site)]
        chosen = {name: choose_engine(each.engine, on_cpu=machine.spec.is_cpu) for name, each in site.slots.items()}
        engines, report = {name: str(engine) for name, engine in chosen.items()}, None
        if boot:
            from dropgate.doctor.boot_check import check_boot
            from dropgate.pipeline.settings import load_settings

            report = check_boot(load_settings(slot or next(iter(site.slots)), quantize="none"))
            findings += report.findings
        for engine in dict.fromkeys(chosen.values()) if devices else ():
            findings += check_toolchain(engine, machine)
        data = {"host": machine.name, "role": machine.role, "gpu": machine.gpu, "engines": engines}
        details = {
            "cards": [d.model_dump() for d in devices],
            "findings": [f.model_dump(mode="json") for f in findings],
        }
        rows = [
            (
                d.index,
                d.name,
                f"{d.memory_gib:.2f}",
                f"{d.free_gib:.2f}",
                d.compute_capability,
                "NVLink" if d.nvlink else "PCIe",
                d.driver,
            )
            for d in devices
        ]
        gpus = table(("GPU", "name", "GiB", "free", "capability", "link", "driver"), rows)
        whole: dict[str, object] = {**data, **details}
        ending = []
        if report:
            path = paths.home("reports") / f"doctor-{time.strftime('%Y%m%d-%H%M%S')}.json"
            paths.write_atomically(path, json.dumps(whole | {"boot": report.model_dump(mode="json")}, indent=1))
            whole |= {"boot": report.model_dump(mode="json", exclude={"engine_log"}), "report": str(path)}
            said = f"\n{report.engine} {'works' if report.works else 'does not work'} on this host."
            ending = [*tasks_view(report.tasks), plain(f"{said} The report, with vLLM's log and no token, is {path}")]
        terminal.answer(
            whole,
            plain(f"host    {machine.name} ({machine.role})\nhome    {paths.home()}\ncache   {paths.cache()}"),
            *(plain(f"slot    {name} runs on {engine}") for name, engine in engines.items()),
            gpus
            if devices
            else plain(f"GPUs    none; models run on the CPU, in {machine.spec.memory_gib:.0f} GiB of memory"),
            *findings_view(findings),
            *ending,
            code=Verdict.ERROR.exit_code if any(finding.ends_run for finding in findings) else 0,
        )
