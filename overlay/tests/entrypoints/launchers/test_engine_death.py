# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Each launcher raises an error when its engine dies, and none when it is signalled."""

import asyncio
import contextlib
import signal
from unittest import mock

import pytest
from fastapi import FastAPI

from vllm.entrypoints.cli import serve
from vllm.entrypoints.launchers import dp_supervisor, launcher
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.utils import wait_for_completion_or_failure

pytestmark = [
    pytest.mark.skip_global_cleanup,
    pytest.mark.parametrize("dies", [True, False]),
]


def fails_if(dies, error):
    return pytest.raises(error) if dies else contextlib.nullcontext()


def test_the_api_server(dies):
    engine = mock.Mock(errored=False, is_running=True, dead_error=EngineDeadError())
    engine.should_keep_api_server_alive = False
    app = FastAPI()
    app.state.engine_client = engine

    async def end():
        while not app.state.server.started:
            await asyncio.sleep(0.01)
        engine.errored, engine.is_running = True, False  # a signal stops it too
        if dies:
            launcher.terminate_if_errored(app.state.server, engine)
        else:
            signal.raise_signal(signal.SIGTERM)

    async def run():
        with launcher.create_server_socket(("127.0.0.1", 0), reuse_port=False) as sock:
            ending = asyncio.create_task(end())
            await (await launcher.serve_http(app, sock, port=sock.getsockname()[1]))
            await ending

    with fails_if(dies, EngineDeadError):
        asyncio.run(run())


def test_several_api_servers(monkeypatch, dies):
    """The engine exits with 0, as after a SIGTERM that no other process got."""
    wait = mock.Mock(side_effect=list if dies else KeyboardInterrupt)
    monkeypatch.setattr("vllm.v1.utils.connection.wait", wait)
    servers, engines = mock.Mock(processes=[]), mock.Mock(failed_proc_name=None)
    with fails_if(dies, RuntimeError):
        wait_for_completion_or_failure(servers, engines)


@pytest.mark.parametrize("node_rank", [0, 1], ids=["engines", "workers"])
def test_a_headless_node(monkeypatch, dies, node_rank):
    engine_args = mock.Mock(data_parallel_hybrid_lb=False)
    parallel = engine_args.create_engine_config().parallel_config
    parallel.data_parallel_size_local, parallel.node_rank_within_dp = 1, node_rank
    parallel.data_parallel_master_ip = "127.0.0.1"
    ended = mock.Mock(is_failed=dies, failed_proc_name="EngineCore" if dies else None)
    monkeypatch.setattr("vllm.AsyncEngineArgs.from_cli_args", lambda _: engine_args)
    for name in ("CoreEngineProcManager", "MultiprocExecutor"):
        monkeypatch.setattr(serve, name, mock.Mock(return_value=ended))
    for name in ("Executor", "propagate_flash_late_interaction", "signal"):
        monkeypatch.setattr(serve, name, mock.Mock())
    with fails_if(dies, RuntimeError):
        serve.run_headless(mock.Mock(api_server_count=0, reasoning_parser_plugin=""))


def test_the_data_parallel_supervisor(monkeypatch, dies):
    def start_children(supervisor):
        supervisor._processes.append(mock.Mock(is_alive=lambda: False))
        if not dies:
            supervisor._handle_signal(signal.SIGTERM)

    for name in (
        "configure_logging_from_args",
        "decorate_logs",
        "validate_multi_port_external_lb_args",
    ):
        monkeypatch.setattr(dp_supervisor, name, mock.Mock())
    monkeypatch.setattr(dp_supervisor.DPSupervisor, "_start_children", start_children)
    args = mock.Mock(data_parallel_size_local=0, shutdown_timeout=0)
    with fails_if(dies, RuntimeError):
        dp_supervisor.run_dp_supervisor(args)
