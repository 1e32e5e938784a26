"""The work pool's queues, and which hosts take work from each."""

from dropgate.config.site import Site

POOL = "dropgate"
BENCH = "bench"
SWEEPS = "sweeps"
ERRANDS = "errands"


def host_queue(host: str) -> str:
    return f"host-{host}"


def errand_queue(host: str) -> str:
    return f"{ERRANDS}-{host}"


def gpu_queue(site: Site, host: str) -> str:
    """Benches with the same GPUs share one, so that either can stand in for the other."""
    described = site.hosts[host]
    if described.role != "bench" or described.gpu is None:
        return host_queue(host)
    return f"{BENCH}-{described.cards}x-{site.catalogue().find(described.gpu)}"


def queues_of(site: Site, host: str) -> tuple[list[str], list[str]]:
    """Those whose runs fill the GPU, taken one at a time; and those whose runs may go on beside one."""
    if site.hosts[host].role != "bench":
        return [host_queue(host)], [errand_queue(host)]
    catalogue = site.catalogue()
    benches = {name: each.gpu for name, each in site.hosts.items() if each.role == "bench"}
    blackwell = [name for name, gpu in benches.items() if gpu and catalogue.gpus[catalogue.find(gpu)].native_fp4]
    sweeps = [SWEEPS] if host in (blackwell or benches) else []
    return sorted({BENCH, gpu_queue(site, host), host_queue(host)}), [ERRANDS, errand_queue(host), *sweeps]
