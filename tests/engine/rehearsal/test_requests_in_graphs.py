# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""No request stops upstream's CUDA worker, with its asynchronous scheduling."""

import pytest

from tests.engine import any_request
from tests.models import EXAMPLE


@pytest.mark.slow
def test_no_request_stops_the_server(rehearse):
    # Without thinking budgets: the rehearsal cannot translate upstream's kernel.
    with rehearse(EXAMPLE, any_request.EVERY_FIELD) as server:
        server.wait_until_ready()
        any_request.check_survival(server, mixtures=300)
