# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""One fault at a time on a healthy node, from sysfs and NVML to the report."""

import shlex
import shutil
import struct
import threading

import pytest

from tests.doctor.machine import (
    FORCED_P2P,
    GIB,
    Gpu,
    Machine,
    behind_a_switch,
    config_space,
    disk_usage,
    on_root_ports,
)
from vllm.distributed.collectives.results import NO_TIME, RANK_DEPENDENT_ORDER, Trial
from vllm.entrypoints.cli.gguf.doctor import reading
from vllm.platforms import gpu_survey
from vllm.third_party import pynvml

ROOT_PORT, SWITCH, PORT, CARD = behind_a_switch(0x20, 1)[0].path


def switched(**options):
    return Machine(behind_a_switch(0x20, 2) + behind_a_switch(0x40, 2), **options)


def direct(count=2, **options):
    return Machine(on_root_ports(range(0, 16 * count, 16)), **options)


def test_a_healthy_node(doctor):
    assert doctor(switched()).status == 0 and doctor.report["ok"]
    assert list(doctor.ok) == [
        *("driver", "GPUs", "links", "topology", "peer access", "BAR1", "ACS"),
        *("IOMMU", "HMM", "/dev/shm", "settings", "all-reduce"),
    ]
    assert doctor.calls == [((0, 1, 2, 3), 60)] and not doctor.notes


@pytest.mark.parametrize(
    "device, limit, value, text, remedy",
    [
        (CARD, "width", 8, f"{PORT}, to GPU 0, came up with 8 of 16", "reseat"),
        (SWITCH, "width", 8, f"{ROOT_PORT}, to GPUs 0, 1, came up with 8", "reseat"),
        (PORT, "most_width", 8, "to GPU 0, has only 8 of 16", "bifurcation"),
        (ROOT_PORT, "most_speed", 4, "GPUs 0, 1, supports only Gen4", "BIOS"),
        (SWITCH, "most_speed", 3, "GPUs 0, 1, supports only Gen3", "BIOS"),
    ],
)
def test_a_weak_link(doctor, device, limit, value, text, remedy):
    setattr((machine := switched()).devices[device], limit, value)
    assert doctor(machine).report["problems"] == 1 and "links" not in doctor.ok
    assert text in doctor.problems["links"] and remedy in doctor.problems["links"]


def test_half_the_lanes_of_the_next_generation_will_do(doctor):
    machine = switched()
    for end in (machine.devices[ROOT_PORT], machine.devices[SWITCH]):
        end.most_width, end.speed, end.most_speed = 8, 6, 6
    assert doctor(machine).status == 0


def test_switches_below_a_switch(doctor):
    above = "0000:00:01.1", "0000:01:00.0"
    gpus = [
        Gpu((*above, f"0000:02:0{i}.0", *gpu.path[1:]))
        for i, bus in enumerate((0x20, 0x40))
        for gpu in behind_a_switch(bus, 2)
    ]
    (machine := Machine(gpus)).devices["0000:02:01.0"].width = 4
    assert "0000:02:01.0, to GPUs 2, 3, came up" in doctor(machine).problems["links"]
    assert "None of the 7" in doctor.ok["ACS"]


@pytest.mark.parametrize("is_virtual", [False, True])
@pytest.mark.parametrize("loaded", [5, 3])
def test_the_speed_is_judged_under_load(doctor, monkeypatch, loaded, is_virtual):
    machine, seen = switched(is_virtual=is_virtual), threading.Event()
    look = reading._generation_now

    def looking(card, link):
        if (generation := look(card, link)) == loaded and link.device == CARD:
            seen.set()
        return generation

    def load():
        for machine.devices[CARD].speed in (loaded, 1):
            machine.write(doctor.root)
            assert seen.wait(60)

    monkeypatch.setattr(reading, "_SECONDS_BETWEEN_LOOKS", 0.001)
    monkeypatch.setattr(reading, "_generation_now", looking)
    machine.devices[CARD].speed, doctor.while_measuring = 1, load
    fault = doctor(machine).problems.get("links", "")
    assert ("GPU 0, stayed under load at Gen3" in fault) if loaded == 3 else not fault
    assert "links" not in doctor.notes


@pytest.mark.parametrize(
    "config, status",
    [
        (config_space(None), "ok"),
        (bytes(4096), "ok"),
        (config_space(0x0004), "problem"),
        (config_space(0x0008), "problem"),
        (config_space(0x0020, at=0xFF8), "problem"),
        (config_space(0x001D)[:64], "unchecked"),
        (config_space(0x001D)[:256], "unchecked"),
        (b"\xff" * 4096, "unchecked"),
        (bytes(256) + struct.pack("<I", 0x100 << 20 | 1) + bytes(3836), "unchecked"),
    ],
    ids=[
        *("absent", "empty", "request", "completion", "egress"),
        *("user", "short", "dead", "loop"),
    ],
)
def test_the_acs_of_a_port(doctor, config, status):
    (machine := switched()).devices[PORT].config = config
    findings = doctor(machine).report["findings"]
    assert [f["status"] for f in findings if f["check"] == "ACS"] == [status]


def test_without_root_acs_is_not_called_fine(doctor):
    assert doctor(switched(is_root=False)).status == 3 and not doctor.report["ok"]
    assert list(doctor.unchecked) == ["ACS"] and "sudo" in doctor.unchecked["ACS"]


@pytest.mark.parametrize(
    "options, status, check, text",
    [
        ({"iommu": "DMA-FQ"}, "problem", "IOMMU", "iommu=pt"),
        ({"iommu": "identity"}, "ok", "IOMMU", "passes addresses through"),
        ({"hmm": "N"}, "problem", "HMM", "'options nvidia_uvm uvm_disable_hmm=1'"),
        ({"hmm": None}, "unchecked", "HMM", "modprobe nvidia_uvm"),
        ({"peer_status": 1}, "problem", "peer access", "6 of 6 pairs"),
        ({"peer_status": 6}, "unchecked", "peer access", "does not say"),
        ({"errors": {"DeviceGetP2PStatus": 3}}, "unchecked", "peer access", "not say"),
        ({"errors": {"DeviceGetBAR1MemoryInfo": 3}}, "unchecked", "BAR1", "its size"),
        ({"driver": "570.86.10"}, "problem", "driver", "R580 or newer"),
        ({"errors": {"DeviceGetName": 15}}, "problem", "driver", "Xid"),
    ],
)
def test_one_fact(doctor, options, status, check, text):
    assert text in doctor(switched(**options)).found(status)[check]
    assert doctor.status == {"ok": 0, "problem": 1, "unchecked": 3}[status]
    assert {*doctor.problems, *doctor.unchecked} <= {check}


def test_a_small_bar1(doctor):
    (machine := switched()).gpus[2].bar1 = GIB // 4
    assert "GPU 2 it spans only 0.25 GiB" in doctor(machine).problems["BAR1"]


def test_forced_p2p_keeps_the_drivers_other_keys(doctor):
    doctor.trials.append(doctor.trial("b12x-oneshot", us=350))
    command = doctor(direct(registry="Other=0x1; ForceP2P=0")).problems["ForceP2P"]
    line = shlex.split(command.splitlines()[-1])[1]
    assert line == f'options nvidia NVreg_RegistryDwords="Other=0x1;{FORCED_P2P}"'
    assert "ForceP2P" in doctor(direct(registry=FORCED_P2P.replace("0x11", "17"))).ok


def test_forced_p2p_is_not_asked_for_where_a_kernel_wins_without_it(doctor):
    doctor.trials = [doctor.trial(rate=80), doctor.trial("b12x-oneshot", us=12)]
    assert doctor(direct()).status == 0 and "Not needed" in doctor.ok["ForceP2P"]
    assert "12 µs, on b12x-oneshot" in doctor.ok["all-reduce"]


@pytest.mark.parametrize(
    "trials, options",
    [
        ([], ["--no-measure"]),
        ([], []),
        ([Trial("b12x-oneshot", failure=NO_TIME)], []),
        ([Trial("flashinfer", failure="no nvcc")], []),
        ([Trial("b12x-ring", {2048: 1e5, 8192: 4e5})], []),
        ([Trial("flashinfer", {1: 350}), Trial("b12x-oneshot", failure=NO_TIME)], []),
    ],
    ids=["no-measure", "only-nccl", "timeout", "build-error", "prefill", "push-only"],
)
def test_forced_p2p_without_timed_peer_loads_is_unchecked(doctor, trials, options):
    doctor.trials = [doctor.trial(rate=80), *trials]
    assert doctor(direct(), *options).status == 3
    assert "No PCIe kernel that could need it was timed" in doctor.unchecked["ForceP2P"]
    assert "reboot" not in doctor.text(*options)


def test_forced_p2p_after_nccl_failure_is_unchecked(doctor):
    doctor.trials = [Trial("nccl", failure="unhandled system error")]
    assert list(doctor(direct()).problems) == ["all-reduce"]
    assert list(doctor.unchecked) == ["ForceP2P"]


def test_forced_p2p_with_only_pushing_kernels_is_note(doctor):
    doctor.trials += [
        doctor.trial("flashinfer", us=40),
        Trial("b12x-oneshot", failure=RANK_DEPENDENT_ORDER),
        Trial("b12x-oneshot-norm", {2: 40, 4: 40, 8: 40}),
    ]
    assert doctor(direct(8)).status == 0 and list(doctor.notes) == ["ForceP2P"]


def test_forced_p2p_with_kernel_faster_above_one_token_is_ok(doctor):
    doctor.trials.append(Trial("b12x-oneshot-norm", {2: 12, 4: 13, 8: 14}))
    assert "Not needed" in doctor(direct(8)).ok["ForceP2P"]


def test_geforce_cards_are_not_told_to_force_peer_access(doctor, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    gpus = on_root_ports((0, 16), name="NVIDIA GeForce RTX 5090")
    doctor.trials = [doctor.trial(rate=80)]
    assert list(doctor(Machine(gpus, peer_status=2)).problems) == ["peer access"]
    assert "GeForce" in doctor.problems["peer access"]


def test_nvlink_is_spared_the_traps_of_pcie(doctor, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_LEVEL", "NVL")
    assert (
        doctor(switched(nvlink=True, iommu="DMA", hmm="N", is_root=False)).status == 0
    )


@pytest.mark.parametrize(
    "name, harmful, harmless",
    [
        ("NCCL_P2P_DISABLE", "1", "0"),
        ("NCCL_P2P_LEVEL", "nvl", "SYS"),
        ("NCCL_SHM_DISABLE", "1", "0"),
        ("NCCL_MAX_NCHANNELS", "2", "16"),
        ("NCCL_PROTO", "Simple", "LL,LL128,Simple"),
        ("NCCL_PROTO", "LL", "^LL128"),
        ("NCCL_ALGO", "Tree", "Ring,Tree"),
        ("NCCL_DEBUG", "TRACE", "INFO"),
        ("CUDA_LAUNCH_BLOCKING", "1", "0"),
        ("VLLM_GGUF_ALL_REDUCE", "off", "auto"),
    ],
)
def test_a_harmful_setting(doctor, monkeypatch, name, harmful, harmless):
    monkeypatch.setenv(name, harmful)
    assert f"{name}={harmful} " in doctor(switched()).problems["settings"]
    monkeypatch.setenv(name, harmless)
    assert doctor(None).status == 0


def test_nccl_reads_its_files_too(doctor, monkeypatch):
    for name in ("etc/nccl.conf", "home/.nccl.conf"):
        (path := doctor.root / name).parent.mkdir(parents=True)
        path.write_text("#NCCL_SHM_DISABLE=1\nNCCL_P2P_DISABLE=1\n")
        assert f"Remove it from {path}." in doctor(switched()).problems["settings"]
    monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
    assert doctor(None).status == 0


@pytest.mark.parametrize(
    "trial, status, text",
    [
        (Trial("nccl-p2p", failure="it hung", hung=True), "problem", "Hung: nccl-p2p"),
        (Trial("flashinfer", failure="no nvcc"), "note", "flashinfer failed: no nvcc"),
        (Trial("flashinfer", failure=NO_TIME), "unchecked", "--seconds 600"),
    ],
)
def test_a_candidate_that_fails_beside_nccl(doctor, trial, status, text):
    doctor.trials.append(trial)
    assert text in doctor(switched()).found(status)["all-reduce"]
    assert list(doctor.report["settings"]) == ["--tensor-parallel-size 4"]


WRONG_SUMS = "its sums of 4 tokens are wrong in a graph"
NO_P2P = {"NCCL_P2P_DISABLE": "1"}


@pytest.mark.parametrize("name", ["nccl-p2p", "flashinfer", "b12x-ring"])
@pytest.mark.parametrize(
    "failure",
    [
        WRONG_SUMS,
        "NCCL's sums of 1 tokens are wrong",
        "its sums of 2048 tokens lose accuracy",
    ],
)
def test_wrong_sums_over_peer_access_are_problem(doctor, name, failure):
    doctor.trials.append(Trial(name, failure=failure))
    assert doctor(switched()).status == 1
    assert f"{name} failed: {failure}" in doctor.problems["all-reduce"]
    assert "Peer traffic may be corrupted" in doctor.problems["all-reduce"]
    assert ("NCCL_P2P_DISABLE=1" in doctor.report["settings"]) == (name == "nccl-p2p")


def test_wrong_sums_without_peer_access_point_to_memory(doctor):
    doctor.trials = [
        Trial("nccl", failure=WRONG_SUMS),
        Trial("nccl-no-p2p", failure=WRONG_SUMS, environment=NO_P2P),
    ]
    assert "Peer access was off" in doctor(switched()).problems["all-reduce"]
    assert "NCCL_P2P_DISABLE=1" not in doctor.report["settings"]


def test_rounding_difference_between_ranks_is_note(doctor):
    failure = "its sums of 2 tokens differ between ranks"
    doctor.trials.append(Trial("b12x-oneshot-norm", failure=failure))
    assert doctor(switched()).status == 0 and failure in doctor.notes["all-reduce"]


def test_slow_nccl_is_no_verdict_until_its_other_settings_were_tried(doctor):
    doctor.trials = [doctor.trial(rate=20), Trial("nccl-p2p", failure=NO_TIME)]
    assert doctor(switched()).status == 3
    assert "under 40% of the 63 GB/s" in doctor.unchecked["all-reduce"]


def test_the_users_tuning_of_nccl_is_pointed_out(doctor, monkeypatch):
    monkeypatch.setenv("NCCL_MIN_NCHANNELS", "8")
    assert "no others were tried" in doctor(switched()).notes["all-reduce"]


def test_a_way_around_a_hang_is_not_offered_if_it_hung_too(doctor):
    doctor.trials = [
        Trial("nccl", failure="it hung", hung=True),
        Trial("nccl-no-p2p", {}, "it hung", {"NCCL_P2P_DISABLE": "1"}, hung=True),
    ]
    assert list(doctor(switched()).report["settings"]) == ["--tensor-parallel-size 4"]


def test_nccl_fails(doctor):
    doctor.trials = [Trial("nccl", failure="unhandled system error")]
    assert "unhandled system error" in doctor(switched()).problems["all-reduce"]
    assert "all-reduce" not in doctor.ok


def test_a_node_in_service_is_left_alone(doctor):
    (machine := switched()).gpus[3].used = 80 * GIB
    assert "other work holds GPU 3" in doctor(machine).unchecked["all-reduce"]
    assert not doctor.calls


def test_six_cards(doctor):
    doctor(direct(6, registry=FORCED_P2P), "--seconds", 9)
    assert doctor.calls == [((0, 1, 2, 3), 9)]
    assert doctor.report["settings"] == {
        "--tensor-parallel-size 4": "uses 4 of the 6 GPUs"
    }


def test_only_visible_cards_count(doctor, monkeypatch):
    (machine := switched()).devices[CARD].width = 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-2fe,9,0")
    assert doctor(machine).report["record"]["node"]["cards"][1]["index"] == 2
    assert "links" in doctor.ok and doctor.calls == [((0, 1), 60)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES=''" in doctor(None).problems["GPUs"]


def test_ranks_that_alternate_between_switches_get_an_order(doctor, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2,1,3")
    assert "CUDA_VISIBLE_DEVICES=0,1,2,3" in doctor(switched()).report["settings"]


@pytest.mark.parametrize(
    "numa_node, sockets, place",
    [(1, (0, 0), "socket 0, NUMA node 1"), (-1, (0,), "socket 0"), (-1, (0, 1), None)],
)
def test_a_numa_node_is_not_a_socket(doctor, numa_node, sockets, place):
    doctor(Machine(on_root_ports((0, 16), numa_node=numa_node), sockets=sockets))
    if place:
        assert f"{place}, no switch" in doctor.ok["topology"]
    else:
        assert "an unknown socket" in doctor.unchecked["topology"]


def test_one_gpu(doctor):
    assert doctor(direct(1, iommu="DMA", is_root=False)).status == 0
    assert list(doctor.ok) == ["driver", "GPUs", "links"] and not doctor.calls
    assert list(doctor.report["settings"]) == ["--tensor-parallel-size 1"]


def test_no_gpu_and_no_driver(doctor, monkeypatch):
    machine = Machine([], errors={"InitWithFlags": pynvml.NVML_ERROR_DRIVER_NOT_LOADED})
    assert "would use the CPU" in doctor(machine).problems["GPUs"]
    assert doctor.status == 1 and not doctor.report["settings"]
    monkeypatch.setattr(gpu_survey, "has_nvidia_gpu", lambda: True)
    assert "driver does not answer" in doctor(None).problems["driver"]


def test_a_virtual_machine_sees_only_the_cards_own_links(doctor):
    machine = direct(4, is_virtual=True)
    machine.devices[machine.gpus[1].path[-1]].width = 8
    assert list(doctor(machine).problems) == ["links"]
    assert "GPU 1, uses 8 of 16 lanes" in doctor.problems["links"]
    assert list(doctor.unchecked) == ["links", "topology", "ACS", "IOMMU", "ForceP2P"]


def test_a_container(doctor, monkeypatch):
    doctor.install(switched(is_root=False, hmm="N"))
    (doctor.root / ".dockerenv").touch()
    monkeypatch.setattr(shutil, "disk_usage", disk_usage(64 << 20))
    assert "--shm-size" in doctor(None).problems["/dev/shm"]
    assert "On the host" in doctor.problems["HMM"]
    assert "outside the container" in doctor.unchecked["ACS"]


def test_a_sandbox_without_sysfs(doctor):
    doctor.install(switched(registry=None))
    shutil.rmtree(doctor.root / "sys")
    assert doctor(None).status == 3
    hidden = ["links", "topology", "ACS", "IOMMU", "HMM", "ForceP2P"]
    assert list(doctor.unchecked) == hidden and not {*hidden} & {*doctor.ok}
