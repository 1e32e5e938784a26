import json

import pynvml
import pytest
import typer

from dropgate import InfrastructureError, InputError
from dropgate.cli.doctor import doctor
from dropgate.config.catalogue import Catalogue
from dropgate.config.site import Site, load_site
from dropgate.hardware import nvml
from dropgate.hardware.machine import this_machine
from tests.support.command import codes
from tests.support.nvml import fake_gpus


@pytest.mark.parametrize(
    ("typed", "gpu"),
    [
        ("H100 NVL", "h100-nvl"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("h100_pcie", "h100-pcie"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("L4", "l4"),
    ],
)
def test_gpus_are_found_as_people_and_nvidia_smi_name_them(typed, gpu):
    assert Catalogue.shipped().find(typed) == gpu


@pytest.mark.parametrize("typed", ["NVIDIA A100-SXM4-40GB", "L40", "RTX 6000", ""])
def test_a_similar_name_is_not_taken_for_a_gpu(typed):
    with pytest.raises(InputError):
        Catalogue.shipped().find(typed)


def test_a_site_adds_gpus(site):
    site("gpus: {h20: {memory_gib: 95, compute_capability: 9.0}}")
    assert load_site().catalogue().find("NVIDIA H20") == "h20"


def test_local_gpus_are_measured(monkeypatch):
    fake_gpus(monkeypatch)
    machine = this_machine(Site())
    assert (machine.gpu, machine.cards, machine.nvlink, machine.driver) == ("h100-nvl", 2, True, "590.48")
    assert machine.spec.memory_gib == pytest.approx(93.10, abs=0.01)


@pytest.mark.parametrize(("variable", "visible"), [("1", "1"), ("GPU-1a,0", "1,0"), ("0,7,1", "0")])
def test_cuda_visible_devices_is_honoured(monkeypatch, variable, visible):
    fake_gpus(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert this_machine(Site()).visible == visible


def test_a_gpu_host_in_trouble_never_falls_back_to_the_cpu(monkeypatch, tmp_path):
    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    fake_gpus(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InfrastructureError, match="names none"):
        this_machine(Site())
    monkeypatch.setattr(pynvml, "nvmlInit", mismatch)
    monkeypatch.setattr(nvml, "DRIVER_FILES", (tmp_path,))
    with pytest.raises(InfrastructureError, match="NVML failed"):
        this_machine(Site())


def test_doctor_holds_the_gpus_against_the_site(monkeypatch, site, capfd):
    fake_gpus(monkeypatch, total_mib=90000, nvlink=False)
    site("hosts: {prod: {gpu: h100-nvl, cards: 2, link: nvlink}}")
    monkeypatch.setenv("DROPGATE_HOST", "prod")
    with pytest.raises(typer.Exit):
        doctor(as_json=True)
    answer = json.loads(capfd.readouterr().out)
    assert [(spec["driver"], spec["nvlink"]) for spec in answer["cards"]] == [("590.48", False)] * 2
    assert {"host-differs", "card-differs"} <= codes(answer)
