# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""For `--worker-extension-cls`: removes a wait between streams in a running worker."""

from unittest import mock

from vllm.model_executor.layers.quantization.gguf.host import runtime
from vllm.v1.worker.ubatching import UBatchContext


def _find_waits(name):
    """Returns the (object, method name) pairs without which that wait is missing."""
    uploads = [each._uploads for each in runtime._runtimes.values()]
    return {
        "collective_for_input": [(UBatchContext, "_wait_compute_done")],
        "kernel_for_collective": [(UBatchContext, "_wait_comm_done")],
        "upload_for_last_reader": [(each._stream, "wait_stream") for each in uploads],
        "kernel_for_upload": [
            (place.arrival, "wait") for each in uploads for place in each._places
        ],
    }[name]


class MissingWaits:
    def remove_wait(self, name):
        for owner, method_name in _find_waits(name):
            mock.patch.object(owner, method_name, lambda *_: None).start()
