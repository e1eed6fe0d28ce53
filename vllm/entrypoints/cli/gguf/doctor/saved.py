# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Takes the record out of a report that was saved as JSON."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from vllm.entrypoints.cli.gguf.doctor.record import Node, Record
from vllm.transformers_utils.gguf import GGUFError

if TYPE_CHECKING:
    from vllm.distributed.collectives.results import Measurements


def _measurements(saved: object) -> "Measurements":
    from pydantic import TypeAdapter

    from vllm.distributed.collectives.results import Measurements

    measurements = TypeAdapter(Measurements).validate_python(saved)
    for trial in measurements.trials:
        if not all(n > 0 and 0 < us < 1e12 for n, us in trial.microseconds.items()):
            raise ValueError(f"the times of {trial.name} are impossible")
    return measurements


def load(path: Path) -> Record:
    from pydantic import TypeAdapter, ValidationError

    try:
        match json.loads(path.read_bytes()):
            case {"record": {"node": node, "measurements": times}}:
                node = TypeAdapter(Node).validate_python(node)
                return Record(node, None if times is None else _measurements(times))
        cause = "it holds no record"
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, (error.title, *fault["loc"])))
        cause = f"its record has a fault at {place}: {fault['msg']}"
    except OSError as error:
        cause = error.strerror or str(error)
    except ValueError as error:
        cause = f"this is not the doctor's report ({error})"
    raise GGUFError(path, cause, "Save one with `vllm gguf doctor --json > FILE`")
