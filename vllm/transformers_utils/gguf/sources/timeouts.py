# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Clamps the timeouts of huggingface_hub's requests to what poll(2) accepts.

httpcore2 passes its connect timeout to a selector, which raises OverflowError if the
milliseconds exceed a C int. huggingface_hub prefers its environment variables to any
`etag_timeout` argument, so a caller cannot pass a smaller value.
"""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import httpx2

MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000  # 24.8 days
_TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")


def _is_too_large(value: str) -> bool:
    try:
        return int(value) > MAX_TIMEOUT_SECONDS
    except ValueError:  # unset, or malformed, which huggingface_hub reports
        return False


def _clamp_request_timeouts(request: "httpx2.Request") -> None:
    request.extensions["timeout"] = {
        phase: None if seconds is None else min(seconds, MAX_TIMEOUT_SECONDS)
        for phase, seconds in request.extensions["timeout"].items()
    }


def clamp_hub_timeouts() -> None:
    """Registers a request hook on the HTTP client that all hub calls share.

    Does nothing, and imports nothing, unless an environment variable exceeds the limit.
    """
    if not any(_is_too_large(os.environ.get(name, "")) for name in _TIMEOUT_VARIABLES):
        return
    from huggingface_hub import set_client_factory

    # There is no public getter, and the application may have set its own factory.
    from huggingface_hub.utils._http import _GLOBAL_CLIENT_FACTORY as previous_factory

    def create_client() -> "httpx2.Client":
        client = previous_factory()
        client.event_hooks["request"].append(_clamp_request_timeouts)
        return client

    set_client_factory(create_client)
