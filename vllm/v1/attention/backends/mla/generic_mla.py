# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Dense MLA: the sparse backend's kernels, with the whole context selected."""

from vllm.v1.attention.backends.mla.triton_mla_sparse import (
    TritonMLASparseBackend,
    TritonMLASparseImpl,
)


class GenericMLABackend(TritonMLASparseBackend):
    @staticmethod
    def get_name() -> str:
        return "GENERIC_MLA"

    @staticmethod
    def get_impl_cls() -> type["GenericMLAImpl"]:
        return GenericMLAImpl

    @classmethod
    def is_sparse(cls) -> bool:
        return False


class GenericMLAImpl(TritonMLASparseImpl):
    # `is_sparse` stays true: it is how MLAAttention learns to skip its MHA prefill.
    backend = GenericMLABackend
    supports_dcp = False

    def selected(self, tokens: int) -> None:
        return None
