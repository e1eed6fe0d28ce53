# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`vllm gguf doctor`: reads a node into a plain record, and judges that record.

`reading` and `pci` look at the machine, and change nothing on it. The checks in
`hardware`, `host` and `all_reduces` see only the record, which may be another
machine's.

vllm.distributed is imported only where there are measurements. Importing it finds the
platform, which can fail on the very nodes that need a doctor.
"""
