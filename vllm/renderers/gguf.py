# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Renders chats for a GGUF model, whose template was written for llama.cpp.

llama.cpp starts a chat with the BOS token if the tokenizer starts any text with it,
whether or not the template writes one. So some exporters take it out of the template.
"""

import itertools
from dataclasses import replace
from typing import Any

import regex as re

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.renderers.hf import HfRenderer, resolve_chat_template
from vllm.renderers.params import ChatParams, TokenizeParams
from vllm.transformers_utils.gguf import printable
from vllm.transformers_utils.gguf.tokenizers.chat_templates import (
    BYTE_ORDER_MARK,
    PASS_TEMPLATE,
    template_fault,
)

# A prompt has this key from its rendering until it is tokenized.
_HAS_BOS = "_gguf_has_bos"


class GGUFRenderer(HfRenderer):
    def __init__(self, config: VllmConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self._bos: str | None = None
        first = [] if tokenizer is None else tokenizer.encode("a")[:1]
        if first and first[0] == tokenizer.bos_token_id:
            self._bos, self._bos_id = tokenizer.bos_token, tokenizer.bos_token_id

    def _with_checked_template(self, params: ChatParams) -> ChatParams:
        asked = params.get_apply_chat_template_kwargs()
        template = resolve_chat_template(
            self.get_tokenizer(),
            asked.get("chat_template"),
            asked.get("tools"),
            model_config=self.model_config,
        )
        if template is None:
            return params
        if fault := template_fault(template):
            message = printable(f"The chat template {fault}. {PASS_TEMPLATE}.")
            raise VLLMValidationError(message, parameter="chat_template")
        return replace(params, chat_template=template.removeprefix(BYTE_ORDER_MARK))

    def _start_with_one_bos(self, prompt: Any) -> None:
        if self._bos is None or "prompt_embeds" in prompt:
            return
        if (ids := prompt.get("prompt_token_ids")) is not None:
            rest = itertools.dropwhile(lambda index: index == self._bos_id, ids)
            prompt["prompt_token_ids"] = [self._bos_id, *rest]
        else:
            text = re.sub(rf"\A(\s*{re.escape(self._bos)})+", "", prompt["prompt"])
            prompt |= {"prompt": self._bos + text, _HAS_BOS: True}

    def render_messages(self, messages: Any, params: ChatParams) -> Any:
        params = self._with_checked_template(params)
        conversation, prompt = super().render_messages(messages, params)
        self._start_with_one_bos(prompt)
        return conversation, prompt

    async def render_messages_async(self, messages: Any, params: ChatParams) -> Any:
        params = self._with_checked_template(params)
        conversation, prompt = await super().render_messages_async(messages, params)
        self._start_with_one_bos(prompt)
        return conversation, prompt

    def _apply_prompt_embeds_to_prompt(  # type: ignore[override]
        self, prompt: Any, *embeddings: Any
    ) -> None:
        """Embeddings are laid out by position, so the ids have to be final by then."""
        self._start_with_one_bos(prompt)
        super()._apply_prompt_embeds_to_prompt(prompt, *embeddings)

    def _tokenize_prompt(self, prompt: Any, params: TokenizeParams) -> Any:
        """A request may have the tokenizer add its special tokens, BOS among them."""
        prompt = prompt.copy()
        if prompt.pop(_HAS_BOS, False) and params.add_special_tokens:
            prompt["prompt"] = prompt["prompt"].removeprefix(self._bos)
        return super()._tokenize_prompt(prompt, params)
