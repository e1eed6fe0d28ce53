# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The error of a failed start ends with what went wrong in the worker."""

import pytest
from transformers import LlamaConfig

from vllm import LLM
from vllm.platforms import current_platform

CAUSE = "the worker's own complaint"


class FailingWorker:
    def __init__(self, **arguments):
        raise OSError(CAUSE)


@pytest.mark.skip_global_cleanup
@pytest.mark.parametrize(
    "executor, process", [("mp", "Worker 0"), ("uni", "The engine core")]
)
def test_the_cause_is_the_last_line(monkeypatch, tmp_path, executor, process):
    if not current_platform.device_type:  # no GPU: forked processes inherit this one
        monkeypatch.setattr(type(current_platform), "device_type", "cpu")
        monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    config = LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=1)
    config.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="initialization failed") as failure:
        LLM(
            str(tmp_path),
            worker_cls=f"{__name__}.{FailingWorker.__name__}",
            distributed_executor_backend=executor,
            skip_tokenizer_init=True,
            enforce_eager=True,
        )
    last = str(failure.value).splitlines()[-1]
    assert last.endswith(f"OSError: {CAUSE}")
    assert last.startswith(process)
