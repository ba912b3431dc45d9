"""Starting a training command again under torchrun, once in each process that NPROC_PER_NODE and NNODES ask for."""

import os
from collections.abc import Sequence

from swift.parallel.interrupts import LAUNCHER_VARIABLE
from swift.utils.errors import UserError

SECONDS_TO_SAVE = 600  # after a signal; torchrun's own 30 are too few for a large model


def launch(words: Sequence[str]) -> int:
    """The exit status. The processes have said why they failed, so torchrun's own report is left out."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    names = ("NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
    given = {name: value for name in names if (value := os.environ.get(name, "").strip())}
    options = [f"--{name.lower()}={value}" for name, value in given.items()]
    if int(given.get("NNODES", 1)) > 1:
        if missing := [name for name in ("NODE_RANK", "MASTER_ADDR") if name not in given]:
            raise UserError(f"NNODES needs {' and '.join(missing)} to be set on every machine.")
    elif "MASTER_PORT" not in given:  # a free port, so that runs on one machine do not meet
        options += ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // int(given.get("NPROC_PER_NODE", 1)))))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SECONDS_TO_SAVE))
    os.environ[LAUNCHER_VARIABLE] = str(os.getpid())
    try:
        run.main([*options, "--module", "--", "swift.cli", *words])
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        status = error.get_first_failure()[1].exitcode
        return status if status > 0 else 128 - status
    return 0
