# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps a request within what the engine can hold, before the engine sees it.

Both model runners copy a request's settings into tables of a fixed width, in 32 or 64
bits. An error there, or while the engine decodes the request, ends every request.
"""

import math
from collections.abc import Sized

import msgspec

from vllm import envs
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest, FinishReason
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

# The widths of the runners' tables. Importing a runner here would import its kernels.
MAX_NUM_ALLOWED_TOKEN_IDS = 1024
MAX_NUM_LOGIT_BIAS_TOKENS = 1024
MAX_NUM_STOP_TOKEN_IDS = 128

_INT64_MAX = 2**63 - 1
_MAX_TOKENS = 2**30  # beyond any context; with a prompt's length, still an int32
# More extreme values choose the same tokens, until float32 overflows and gives NaN.
# The largest bias, scaled by this penalty and the lowest temperature, is still finite.
_MAX_PENALTY, _MAX_BIAS, _MIN_TOP_P = 1e12, 1e24, 1e-30

# What else a client can fill freely. The prompt's ids are checked elsewhere.
_FREE_FIELDS = (
    "request_id",
    "cache_salt",
    "priority",
    "session_id",
    "trace_headers",
    "reasoning_parser_kwargs",
)


def check_form(params: SamplingParams, model_config: ModelConfig) -> None:
    """Refuses what would make the front end's own checks fail with a server error."""
    _check_encodable({"bad_words": params.bad_words})  # or the tokenizer fails
    for name in ("kv_transfer_params", "ec_transfer_params"):
        if not isinstance((params.extra_args or {}).get(name) or {}, dict):
            raise VLLMValidationError(f"{name} must be an object.", parameter=name)
    traced = params.trace_decode_token_ids is not None
    if traced and not model_config.enable_trace_replay:
        raise VLLMValidationError(
            "trace_decode_token_ids needs an engine with --enable-trace-replay.",
            parameter="trace_decode_token_ids",
        )


def fit_to_runner(params: SamplingParams, model_config: ModelConfig) -> None:
    """Refuses what no runner can do, and narrows numbers where no token changes.

    `params` is the request's own copy, with the model's stop tokens added.
    """
    vocab_size = model_config.get_vocab_size()
    _check_sizes(params, vocab_size)
    _check_numbers(params)
    _narrow_numbers(params)
    if words := params.bad_words_token_ids:
        # A tokenizer may know tokens that the model has no logits for, and never says.
        params._bad_words_token_ids = [word for word in words if max(word) < vocab_size]
    _check_that_a_token_is_left(params, vocab_size)


def check_transport(request: EngineCoreRequest) -> None:
    """Refuses a request that would not survive the trip to the engine's process."""
    if not envs.VLLM_ENABLE_V1_MULTIPROCESSING:
        return
    params = request.params
    free = {name: getattr(request, name) for name in _FREE_FIELDS}
    _check_encodable(msgspec.structs.asdict(params) | free)
    try:  # decoding checks the types, and validates the values once more
        MsgpackDecoder(type(params)).decode(MsgpackEncoder().encode(params))
    except msgspec.ValidationError as error:
        raise VLLMValidationError(f"Invalid parameter: {error}") from error


def dead_end_error(finish_reason: FinishReason | None) -> RequestError | None:
    """For a step's output, which ends in an error only if a grammar rejects its token.

    No check can foresee that. It is still the request's doing, and a retry is useless.
    """
    if finish_reason != FinishReason.ERROR:
        return None
    return RequestError(
        code="validation_error",
        message="The structured output cannot go on. Its grammar allows no token, or "
        "only ones that allowed_token_ids, bad_words, logit_bias or "
        "thinking_token_budget rule out.",
    )


def _check_encodable(fields: dict[str, object]) -> None:
    encoder = MsgpackEncoder()
    for name, value in fields.items():
        try:
            if value is not None:
                encoder.encode(value)
        except (OverflowError, RecursionError, UnicodeError) as error:
            raise VLLMValidationError(
                f"{name} must hold only valid Unicode and integers of up to 64 bits, "
                "without endless nesting.",
                parameter=name,
            ) from error


def _at_most(limit: int, name: str, entries: Sized | None, note: str = "") -> None:
    if entries is not None and len(entries) > limit:
        raise VLLMValidationError(
            f"{name} has {len(entries)} entries{note}. At most {limit} are supported.",
            parameter=name,
            value=len(entries),
        )


def _check_sizes(params: SamplingParams, vocab_size: int) -> None:
    _at_most(MAX_NUM_ALLOWED_TOKEN_IDS, "allowed_token_ids", params.allowed_token_ids)
    _at_most(MAX_NUM_LOGIT_BIAS_TOKENS, "logit_bias", params.logit_bias)
    name, note = "stop_token_ids", ", with the model's own"
    _at_most(envs.VLLM_MAX_STOP_TOKEN_IDS, name, params.stop_token_ids, note)
    if params.min_tokens:
        note += ", for min_tokens to hold back"
        _at_most(MAX_NUM_STOP_TOKEN_IDS, name, params.all_stop_token_ids, note)
    for name in ("logprobs", "prompt_logprobs"):  # --max-logprobs may allow more
        if (count := getattr(params, name)) and count > vocab_size:
            raise VLLMValidationError(
                f"{name} must be at most the vocabulary's size, {vocab_size}.",
                parameter=name,
                value=count,
            )


def _check_numbers(params: SamplingParams) -> None:
    highest = _INT64_MAX - (params.n - 1)  # each further sample takes the next seed
    if params.seed is not None and not -_INT64_MAX - 1 <= params.seed <= highest:
        raise VLLMValidationError(
            f"seed must be between {-_INT64_MAX - 1} and {highest} for n={params.n}.",
            parameter="seed",
            value=params.seed,
        )
    if any(map(math.isnan, (params.logit_bias or {}).values())):
        raise VLLMValidationError(
            "logit_bias must not hold NaN.", parameter="logit_bias"
        )


def _narrow_numbers(params: SamplingParams) -> None:
    if params.max_tokens is not None:
        params.max_tokens = min(params.max_tokens, _MAX_TOKENS)
    params.min_tokens = min(params.min_tokens, _MAX_TOKENS)
    penalty = params.repetition_penalty
    params.repetition_penalty = min(max(penalty, 1 / _MAX_PENALTY), _MAX_PENALTY)
    params.top_p = max(params.top_p, _MIN_TOP_P)
    if biases := params.logit_bias:
        params.logit_bias = {
            token: bias if bias == -math.inf else min(max(bias, -_MAX_BIAS), _MAX_BIAS)
            for token, bias in biases.items()
        }


def _check_that_a_token_is_left(params: SamplingParams, vocab_size: int) -> None:
    """With every token masked, a runner would answer with token 0."""
    biases, words = params.logit_bias or {}, params.bad_words_token_ids or ()
    banned = {token for token, bias in biases.items() if bias == -math.inf}
    banned.update(word[0] for word in words if len(word) == 1)
    if params.min_tokens and params.structured_outputs is None:  # a grammar may stop
        banned |= params.all_stop_token_ids
    if not banned:
        return
    if all(token in banned for token in params.allowed_token_ids or range(vocab_size)):
        raise VLLMValidationError(
            "No token is left to generate: bad_words, logit_bias or min_tokens rule "
            "out all that are allowed. Add one to allowed_token_ids, or ban fewer.",
            parameter="allowed_token_ids",
        )
