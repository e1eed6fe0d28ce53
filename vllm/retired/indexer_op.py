# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Registers the indexer's op under its former name too."""

from vllm.model_executor.models.generic_indexer import _select_tokens
from vllm.utils.torch_utils import direct_register_custom_op

direct_register_custom_op(
    "portable_indexer",
    _select_tokens,
    mutates_args=["selected"],
    fake_impl=lambda *arguments, **options: None,
)
