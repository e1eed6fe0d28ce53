# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`make node-report`: checks a node, measures a model on it, and writes one report."""
