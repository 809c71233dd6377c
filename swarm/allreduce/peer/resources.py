"""Checks up front that the machine has what hivemind's optimizer needs, or it would fail midway, in a subprocess."""

import math
import os
import shutil
from collections.abc import Sequence

import psutil

from swarmpulse.swarm.allreduce.bandwidth import megabits_for_a_round
from swarmpulse.swarm.dht.fork_safety import raise_open_files_limit
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.traffic import Traffic

SHARED_MEMORY = "/dev/shm"
_COPIES = 2  # the weights and their gradients, in float32
_PAGE = 4096
_SPARE_MEMORY = 2**20
_SPARE_FILES = 128
_ROUND_MARGIN = 2  # among many peers, each moves twice as much as among two


def require_resources(tensor_sizes: Sequence[int]) -> None:
    """Raise `ConfigError` if there is too little shared memory, or the limit on open files is too low."""
    memory = _COPIES * sum(4 * size + _PAGE for size in tensor_sizes) + _SPARE_MEMORY
    if os.path.isdir(SHARED_MEMORY) and memory > (free := shutil.disk_usage(SHARED_MEMORY).free):
        raise ConfigError(
            f"All-reduce of {sum(tensor_sizes):,} parameters needs {memory / 2**20:,.0f} MiB in {SHARED_MEMORY}, "
            f"which has {free / 2**20:,.0f} MiB free. In Docker, add --shm-size {2 * memory // 2**20}m. "
            "Sparse rounds need none."
        )
    files = psutil.Process().num_fds() + _COPIES * len(tensor_sizes) + _SPARE_FILES
    if files > (limit := raise_open_files_limit()):
        raise ConfigError(
            f"All-reduce of {len(tensor_sizes):,} tensors needs {files:,} open files, and the limit is {limit:,}. "
            f"Raise it with `ulimit -n {2 * files}`, systemd's LimitNOFILE or Docker's --ulimit nofile. "
            "Sparse rounds need no more than usual."
        )


def require_bandwidth(parameters: int, timeout: float, traffic: Traffic) -> None:
    """Raise `ConfigError` if a bandwidth cap is too low: one slow peer makes the round fail for all."""
    needed = megabits_for_a_round(parameters, timeout)
    for flag, cap in ("--max_upload", traffic.up.cap), ("--max_download", traffic.down.cap):
        if cap is not None and cap < _ROUND_MARGIN * needed:
            raise ConfigError(
                f"With {flag} {cap:g}, all-reduce of {parameters:,} parameters could not end within its {timeout:g} s, "
                f"and would fail for every peer. Allow {math.ceil(10 * _ROUND_MARGIN * needed) / 10:g} Mbit/s or more."
            )
