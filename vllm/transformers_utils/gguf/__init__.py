# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""From a GGUF reference to a config, a tokenizer and a load plan.

Data flows one way: `sources` gives local files, `format` validates their headers,
`tokenizers`, `configs` and `planning` interpret them, and `resolve` writes the results
to a folder.

This module is what the rest of vLLM imports, whatever the model. So it needs only the
standard library until it meets a GGUF reference. The subfolders take nothing from it.
"""

from pathlib import Path
from typing import Any

from vllm.transformers_utils.gguf.constants import (
    CHAT_TEMPLATE,
    DEFAULT_REASONING,
    QUANTIZATION,
    TOOL_TEMPLATE,
)
from vllm.transformers_utils.gguf.errors import GGUFError, name_some, printable
from vllm.transformers_utils.gguf.sources.recognition import (
    has_gguf_suffix,
    holds_only_gguf,
    is_gguf_reference,
    list_folder,
    may_hold_gguf,
)
from vllm.transformers_utils.gguf.sources.timeouts import clamp_hub_timeouts

__all__ = [
    "CHAT_TEMPLATE",
    "GGUFError",
    "QUANTIZATION",
    "completion_reasoning_ended",
    "file_chat_template",
    "gguf_quant_config",
    "has_gguf_suffix",
    "has_only_a_tokenizer",
    "holds_only_gguf",
    "is_gguf_model",
    "is_gguf_reference",
    "is_whole_gguf",
    "list_folder",
    "may_hold_gguf",
    "name_some",
    "printable",
    "resolve_if_gguf",
    "weights_in_download_dir",
]

# Upstream's hub helpers import this module, so this precedes any model's first request.
clamp_hub_timeouts()


def is_gguf_model(model_config: Any) -> bool:
    """Whether a ModelConfig, which may be None or half built, was resolved by us."""
    hf_config = getattr(model_config, "hf_config", None)
    quantization = getattr(hf_config, "quantization_config", None)
    return isinstance(quantization, dict) and (
        quantization.get("quant_method") == QUANTIZATION
    )


def has_only_a_tokenizer(folder: str | Path) -> bool:
    """As has the folder that a GGUF file's tokenizer is resolved to."""
    has_config = any(Path(folder, f"{n}.json").exists() for n in ("config", "params"))
    return Path(folder, "tokenizer.json").is_file() and not has_config


def resolve_if_gguf(model_config: Any) -> None:
    """Points a ModelConfig that names GGUF files to their folder of ordinary ones."""
    names = model_config.model, model_config.model_weights, model_config.tokenizer
    if any(map(may_hold_gguf, names)):
        from vllm.transformers_utils.gguf.resolve import resolve_model_config

        resolve_model_config(model_config)


def gguf_quant_config(vllm_config: Any) -> Any:
    """The quantization config, for a layer that upstream leaves unquantized.

    It is None unless the model is GGUF, whose embedding table is packed too.
    """
    is_gguf = vllm_config.model_config.quantization == QUANTIZATION
    return vllm_config.quant_config if is_gguf else None


def is_whole_gguf(speculation: Any) -> bool:
    """Whether a SpeculativeConfig names a GGUF that drafts with all of its layers.

    Upstream takes any draft of an architecture with an MTP layer for that layer alone.
    Without a method, we do so only for the target's own file.
    """
    model, method = speculation.model, speculation.method
    is_other = model != speculation.target_model_config.model_weights
    return may_hold_gguf(model) and (method == "draft_model" if method else is_other)


def file_chat_template(model_config: Any, tools: object = None) -> str | None:
    """A GGUF model's own template, for a `--tokenizer` that has none."""
    if not is_gguf_model(model_config):
        return None
    names = (CHAT_TEMPLATE,) if tools is None else (TOOL_TEMPLATE, CHAT_TEMPLATE)
    paths = (Path(model_config.model, name) for name in names)
    return next((path.read_text("utf-8") for path in paths if path.is_file()), None)


def completion_reasoning_ended(engine: Any) -> bool | None:
    """True if a schema binds a plain completion at once. None leaves it to the parser.

    A reasoning parser holds a schema back until the reasoning ends. One that was chosen
    for the chat template says nothing about a prompt that does not use the template.
    """
    if not is_gguf_model(engine.model_config):
        return None
    settings = engine.vllm_config.additional_config
    return (
        True if isinstance(settings, dict) and DEFAULT_REASONING in settings else None
    )


def weights_in_download_dir(arguments: Any) -> str:
    """Downloads a hub's GGUF model into `--download-dir`, and returns its path.

    `arguments` are the EngineArgs, since ModelConfig does not get that option. Without
    the option, or for any other model, the result is empty.
    """
    if not (arguments.download_dir and may_hold_gguf(arguments.model)):
        return ""
    from vllm.transformers_utils.gguf.resolve import HubOptions, download

    options = HubOptions(
        revision=arguments.revision,
        token=arguments.hf_token,
        cache_dir=arguments.download_dir,
    )
    return download(arguments.model, options)
