# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""LoRA adapters for a GGUF model: PEFT's folders, and llama.cpp's files.

`targets` says what a model lets an adapter change. Each format has a reader, and
`loading` joins them. The front end and the workers all call that, and so agree.
"""
