# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Names that a resolved model's folder uses, and by which vLLM finds its parts."""

QUANTIZATION = "gguf"
CHAT_TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# In `additional_config`: the reasoning parser was the template's choice, not a flag's.
DEFAULT_REASONING = "gguf_default_reasoning_parser"
