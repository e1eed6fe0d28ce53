# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Nodes that their owners have described in public.

None is a dump of a machine. Each test says which facts were transcribed from a report.
All else is filled in, with the healthy defaults of `machine.py` and of `Doctor.trial`.
The reports are by the contributors to github.com/local-inference-lab/rtx6kpro.
"""

from tests.doctor.machine import (
    FORCED_P2P,
    Gpu,
    Machine,
    behind_a_switch,
    config_space,
    on_root_ports,
)
from vllm.distributed.collectives.results import Trial

# Source validation, both redirects and upstream forwarding.
ACS_ON = 0x001D


def asus():
    """hardware/asus-esc8000a-e13p-broadcom-switches.md, of voipmonitor's node.

    Transcribed: the cards, four root ports and their switches' buses, two cards to a
    switch, the NUMA nodes, and Gen5 x16. Filled in: the addresses below the switches.
    """
    places = (0x10, 0), (0x70, 0), (0x80, 1), (0xF0, 1)
    gpus = [g for bus, node in places for g in behind_a_switch(bus, 2, numa_node=node)]
    return Machine(gpus, sockets=(0, 1))


def test_the_asus_server_as_it_ships(doctor):
    """Transcribed: both redirects on root and switch ports, at 0x2a0 and 0x170."""
    machine = asus()
    for gpu in machine.gpus:
        machine.devices[gpu.path[0]].config = config_space(ACS_ON, at=0x2A0)
        machine.devices[gpu.path[2]].config = config_space(ACS_ON, at=0x170)
    assert list(doctor(machine).problems) == ["ACS"]
    assert "12 of 12 ports" in doctor.problems["ACS"]
    for port in ("10:01.1", "70:01.1", "80:01.1", "f0:01.1", "f2:01.0"):
        assert f"setpci -s 0000:{port} ECAP_ACS+0x6.w=0000" in doctor.problems["ACS"]
    place = "GPUs 6, 7: socket 1, NUMA node 1, behind the switch 0000:f1:00.0"
    assert place in doctor.ok["topology"]


def test_the_asus_server_with_only_its_root_ports_cured(doctor):
    """Transcribed: the cure leaves 0x0011, and root ports alone are not enough."""
    machine = asus()
    for gpu in machine.gpus:
        machine.devices[gpu.path[2]].config = config_space(ACS_ON, at=0x170)
    assert "8 of 12 ports" in doctor(machine).problems["ACS"]
    assert "0000:10:01.1" not in doctor.problems["ACS"]
    assert doctor(asus()).status == 0


def test_the_asus_server_with_a_root_port_of_four_lanes(doctor):
    """Transcribed: the BIOS gave a root port x4, and GPUs 4 and 5 were slowest.

    Filled in: that the port was theirs.
    """
    machine = asus()
    machine.devices["0000:80:01.1"].most_width = 4
    assert doctor(machine).report["problems"] == 1
    assert "0000:80:01.1, to GPUs 4, 5, has only 4 of 16" in doctor.problems["links"]
    assert "bifurcation" in doctor.problems["links"]


def test_the_threadripper_with_two_switches_is_healthy_when_idle(doctor):
    """hardware/wrx90-cpayne-2switch-flat.md.

    Transcribed: the driver, one socket, the addresses of root ports, switches and
    cards, ACS off, and Gen1 on idle switch ports. Filled in: those ports' addresses.
    """
    machine = Machine(behind_a_switch(0x20, 4) + behind_a_switch(0x40, 4))
    assert machine.gpus[7].path[-1] == "0000:46:00.0"
    for gpu in machine.gpus:
        machine.devices[gpu.path[-2]].speed = 1
    assert not doctor(machine, "--no-measure").problems
    assert "usual when idle" in doctor.notes["links"]
    assert "GPUs 0, 1, 2, 3: socket 0" in doctor.ok["topology"]
    assert "595.45.04" in doctor.ok["driver"] and "ForceP2P" not in doctor.ok


def test_two_turin_sockets_without_switches(doctor):
    """Festr's, in hardware/pcie-bandwidth.md and optimization/nccl-tuning.md.

    Transcribed: eight cards on two sockets' root ports, no IOMMU, NCCL's 48 µs and
    22.2 GB/s untuned and 26 µs and 37.6 GB/s tuned, and the advised registry keys.
    Filled in: addresses, the times at our sizes, the tuned settings, and that the
    driver starts without those keys.
    """
    gpus = on_root_ports((0x00, 0x20, 0x40, 0x60))
    gpus += on_root_ports((0x80, 0xA0, 0xC0, 0xE0), numa_node=1)
    machine = Machine(gpus, sockets=(0, 1))
    doctor.trials = [doctor.trial("nccl", 48, 22.2)]
    assert list(doctor(machine).problems) == ["all-reduce"]
    assert list(doctor.unchecked) == ["ForceP2P"]  # only NCCL was timed
    assert "22 GB/s" in doctor.problems["all-reduce"]

    machine.registry, tuned = FORCED_P2P, {"NCCL_MIN_NCHANNELS": "8"}
    doctor.trials += [doctor.trial("nccl-p2p-8", 26, 37.6, environment=tuned)]
    assert doctor(machine).status == 0
    settings = ["--tensor-parallel-size 8", "NCCL_MIN_NCHANNELS=8"]
    assert list(doctor.report["settings"]) == settings


def test_a_desktop_whose_peer_access_is_offered_but_hangs(doctor):
    """olegbc1's report "Lucifer NCCL 2.30.4 hangs on first all_reduce".

    Transcribed: two cards at Gen5 x8 on one host bridge, the driver, peer access shown
    as OK, and a hang that NCCL_P2P_DISABLE=1 avoids. Filled in: addresses, and x8 as
    the slots' limit.
    """
    name = "NVIDIA RTX PRO 6000 Blackwell Workstation Edition"
    paths = ("0000:00:01.0", "0000:01:00.0"), ("0000:00:06.0", "0000:02:00.0")
    machine = Machine([Gpu(path, name=name) for path in paths], driver="595.71.05")
    for port in machine.ports():
        machine.devices[port].most_width = 8
    doctor.trials = [Trial("nccl", failure="it hung", hung=True)]
    assert "peer access" in doctor(machine).ok and doctor.status == 1
    assert doctor.problems["links"].count("has only 8 of 16 lanes") == 2
    assert "intel_iommu=off" in doctor.problems["all-reduce"]
    assert "NCCL_P2P_DISABLE=1" in doctor.report["settings"]
