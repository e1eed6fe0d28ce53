# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Released names that the engine no longer uses. `vllm.moved_names` leads here."""
