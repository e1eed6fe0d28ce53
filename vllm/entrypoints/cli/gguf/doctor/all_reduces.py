# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks NCCL's settings and the measured all-reduces, and gives those to use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import regex as re

from vllm.entrypoints.cli.gguf.doctor.findings import Finding, Status, name_cards
from vllm.entrypoints.cli.gguf.doctor.hardware import gigabytes_per_second
from vllm.entrypoints.cli.gguf.doctor.host import KernelSpeed
from vllm.entrypoints.cli.gguf.doctor.record import Node

if TYPE_CHECKING:
    from vllm.distributed.collectives.results import Measurements, Trial

_CHECK = "all-reduce"
# Of a link's bandwidth. Users report 60% or more with tuned NCCL, and 35% without.
_LEAST_SHARE = 0.4
_NO_P2P = "sends all traffic through the host's memory"
# A setting, the values that harm, and how.
_HARMFUL = (
    ("NCCL_P2P_DISABLE", "1", _NO_P2P),
    ("NCCL_P2P_LEVEL", "0|LOC|NVL", _NO_P2P),
    ("NCCL_SHM_DISABLE", "1", "sends through the network what no peer access carries"),
    (
        "NCCL_MAX_NCHANNELS",
        "[1-7]",
        "allows fewer than the 8 channels that fill a link",
    ),
    ("NCCL_PROTO", r"Simple|\^LL(,.*)?", "takes away the protocol for decode's sizes"),
    ("NCCL_PROTO", r"LL|\^(.*,)?Simple(,.*)?", "takes away the protocol for prefill"),
    ("NCCL_ALGO", r"Tree|\^(.*,)?Ring(,.*)?", "rules out the ring, which suits PCIe"),
    ("NCCL_DEBUG", "TRACE", "logs every call"),
    ("CUDA_LAUNCH_BLOCKING", "1", "waits for every kernel, and can hang collectives"),
    ("VLLM_GGUF_ALL_REDUCE", "off", "keeps the server from choosing its all-reduce"),
)
_CURE_A_HANG = (
    "Cure the problems above first. If it still hangs, turn the IOMMU off in the BIOS, "
    "or boot with `amd_iommu=off` or `intel_iommu=off`."
)
_PEER_CORRUPTION_HINT = (
    "Peer traffic may be corrupted. Fix any IOMMU, ACS and link problems above, and "
    "look for Xid, AER and IOMMU errors in `dmesg`. The server leaves out a candidate "
    "that fails its check, and NCCL_P2P_DISABLE=1 avoids all peer access."
)
_MEMORY_CORRUPTION_HINT = (
    "Peer access was off, so the GPUs or the host's memory may be faulty. Look for "
    "errors in `dmesg` and in `nvidia-smi -q -d ECC`."
)


def _harmful(node: Node) -> Iterator[tuple[str, str]]:
    for name, values, harm in _HARMFUL:
        setting = node.settings.get(name)
        if not (setting and re.fullmatch(values, setting.value, re.IGNORECASE)):
            continue
        reaches = ("pcie",) if setting.value.upper() == "NVL" else ("pcie", "nvlink")
        if harm != _NO_P2P or node.pairs(*reaches):
            yield name, harm


def nccl_settings(node: Node) -> Iterator[Finding]:
    harmful = list(_harmful(node))
    for name, harm in harmful:
        setting = node.settings[name]
        remedy = f"Remove it from {setting.source}."
        if harm == _NO_P2P:
            remedy += " If it works around a hang, cure the other problems first."
        text = f"{name}={setting.value} {harm}."
        yield Finding("settings", Status.PROBLEM, text, remedy)
    if not harmful:
        yield Finding("settings", Status.OK, "None of NCCL's is known to be harmful.")


def _bandwidth(node: Node, nccl: "Trial", tried_all: bool) -> Finding:
    """Bus bandwidth, as NCCL's tests count it: what each rank sends, over the time."""
    from vllm.distributed.collectives.results import PREFILL_TOKENS, Group

    ranks, tokens = len(node.group), PREFILL_TOKENS[-1]
    size, microseconds = 2 * Group.hidden_size * tokens, nccl.time_of(tokens)
    rate = 2 * (ranks - 1) / ranks * size / microseconds / 1e3
    text = (
        f"{tokens:,} tokens take {microseconds / 1e3:.1f} ms, which is {rate:.0f} GB/s"
    )
    limits = [
        gigabytes_per_second(card.most_generation, card.most_width)
        for card in node.group
        if card.most_generation and card.most_width
    ]
    if limits and rate < _LEAST_SHARE * min(limits):
        return Finding(
            _CHECK,
            Status.PROBLEM if tried_all else Status.UNCHECKED,
            f"{text}. That is under {_LEAST_SHARE:.0%} of the {min(limits):.0f} GB/s "
            "that the cards' links can carry, and slows prefill.",
            "See to the points above. NCCL_DEBUG=INFO makes a server log whether NCCL "
            "goes by P2P or by SHM.",
        )
    return Finding(_CHECK, Status.OK, f"{text}.")


def rate_kernels(node: Node, measurements: "Measurements | None") -> KernelSpeed:
    if not (measurements and measurements.nccl):
        return KernelSpeed.UNMEASURED

    from vllm.distributed.collectives.candidates import CANDIDATES
    from vllm.distributed.collectives.results import DECODE_TOKENS, Group

    if any(measurements.fastest(n) is not measurements.nccl for n in DECODE_TOKENS):
        return KernelSpeed.FASTER
    group = Group(tuple(range(len(node.group))))
    loading = {c.name for c in CANDIDATES if c.collective.loads_from_peers(group)}
    kernels = [t for t in measurements.trials if not (t.is_nccl or t.is_unsupported)]
    timed = {t.name for t in kernels if any(map(t.takes, DECODE_TOKENS))}
    if timed & loading:
        return KernelSpeed.SLOW_PEER_LOADS
    if timed and not any(trial.name in loading for trial in kernels):
        return KernelSpeed.SLOW_PEER_STORES
    return KernelSpeed.UNMEASURED


def _uses_peer_access(node: Node, trial: "Trial") -> bool:
    settings = {name: setting.value for name, setting in node.settings.items()}
    is_disabled = (settings | trial.environment).get("NCCL_P2P_DISABLE", "0") != "0"
    return not (trial.is_nccl and is_disabled)


def measured(node: Node, measurements: "Measurements | None") -> Iterator[Finding]:
    if measurements is None:
        text, remedy = "Not measured.", "Run the doctor without --no-measure."
        if busy := [card for card in node.group if card.is_busy]:
            text = f"Not measured, since other work holds {name_cards(busy)}."
            remedy = "Stop it, or leave those out of CUDA_VISIBLE_DEVICES."
        yield Finding(_CHECK, Status.UNCHECKED, text, remedy)
        return
    failed = [t for t in measurements.trials if t.failure and not t.is_skipped]
    if hung := [trial.name for trial in failed if trial.hung]:
        yield Finding(_CHECK, Status.PROBLEM, f"Hung: {', '.join(hung)}.", _CURE_A_HANG)
    for trial in failed:
        if trial.hung or trial.is_unsupported:
            continue
        text = f"{trial.name} failed: {trial.failure}"
        if trial.has_wrong_sums:
            is_p2p = _uses_peer_access(node, trial)
            hint = _PEER_CORRUPTION_HINT if is_p2p else _MEMORY_CORRUPTION_HINT
            yield Finding(_CHECK, Status.PROBLEM, text, hint)
        elif trial.is_nccl and not measurements.nccl:
            remedy = "NCCL_DEBUG=INFO makes a server log the cause."
            yield Finding(_CHECK, Status.PROBLEM, text, remedy)
        else:
            yield Finding(_CHECK, Status.NOTE, text)
    if skipped := [trial.name for trial in measurements.trials if trial.is_skipped]:
        text = f"The time ran out for {', '.join(skipped)}."
        remedy = (
            "Allow more, with `--seconds 600`. A first run compiles kernels, and a "
            "hang takes time to show."
        )
        yield Finding(_CHECK, Status.UNCHECKED, text, remedy)
    if (best := measurements.fastest(1)) and measurements.nccl:
        text = f"One token takes {best.time_of(1):.0f} µs, on {best.name}."
        yield Finding(_CHECK, Status.OK, text)
        nccl = [trial for trial in measurements.trials if trial.is_nccl]
        tried_all = not any(trial.is_skipped for trial in nccl)
        yield _bandwidth(node, measurements.nccl, tried_all)
        if len(nccl) == 1 and any(name.startswith("NCCL_") for name in node.settings):
            text = "NCCL has settings of yours, so no others were tried for it."
            yield Finding(_CHECK, Status.NOTE, text)


def _better_order(node: Node) -> list[int] | None:
    """Neighbouring ranks exchange the most, so they should share socket and switch."""
    places = [(card.socket or 0, card.switch or "") for card in node.cards]
    moves = sum(a != b for a, b in zip(places, places[1:], strict=False))
    if moves < len(set(places)):
        return None
    indices = (card.index for card in node.cards)
    return [index for _, index in sorted(zip(places, indices, strict=True))]


def _may_work_without_p2p(measurements: "Measurements") -> bool:
    """NCCL hung, and was not then seen to fail without peer access too."""
    failed = [t for t in measurements.trials if t.is_nccl and not t.is_skipped]
    is_tried = any("NCCL_P2P_DISABLE" in trial.environment for trial in failed)
    return any(trial.hung for trial in failed) and not is_tried


def _has_only_peer_corruption(node: Node, measurements: "Measurements") -> bool:
    """Whether NCCL gave wrong sums with peer access, and did not fail without it."""
    trials = [trial for trial in measurements.trials if trial.is_nccl]
    failed = [trial for trial in trials if trial.failure and not trial.is_skipped]
    return any(trial.has_wrong_sums for trial in failed) and all(
        _uses_peer_access(node, trial) for trial in failed
    )


def settings_to_use(node: Node, measurements: "Measurements | None") -> dict[str, str]:
    """Each with its reason."""
    size, count = len(node.group), len(node.cards)
    reason = f"uses {size} of the {count} GPUs" if size < count else "uses every GPU"
    settings = {f"--tensor-parallel-size {size}": reason} if count else {}
    if count < 2:
        return settings
    if order := _better_order(node):
        name = f"CUDA_VISIBLE_DEVICES={','.join(map(str, order))}"
        settings[name] = "keeps the GPUs of a socket or a switch together"
    if measurements and _has_only_peer_corruption(node, measurements):
        settings["NCCL_P2P_DISABLE=1"] = "slow, but peer access gave wrong sums"
    elif measurements and (nccl := measurements.nccl):
        for name, value in nccl.environment.items():
            settings[f"{name}={value}"] = "measured best; `vllm serve` sets it itself"
    elif (
        measurements
        and "NCCL_P2P_DISABLE" not in node.settings
        and _may_work_without_p2p(measurements)
    ):
        settings["NCCL_P2P_DISABLE=1"] = "slow, but may serve until the hang is cured"
    return settings
