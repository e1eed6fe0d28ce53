# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Assertions on the backends that a server reports in `/metrics`."""


def get_backend_names(server):
    """Asserts that no operator has fallen back."""
    records = server.get_backends()
    assert records and not [record for record in records if record.is_fallback]
    return {record.backend for record in records}


def get_operator_records(server, operator):
    """The backend and the reason of each record of a fused block or layer."""
    return {
        (record.backend, record.reason)
        for record in server.get_backends()
        if record.operator == operator and "fused" in record.backend
    }


def uses_fused_layer(server):
    """Whether every layer takes both fused blocks."""
    assert get_backend_names(server)
    return get_operator_records(server, "decoder_layer") == {("cuda_fused", "")}
