"""Forks Python processes that have the large libraries imported already, which saves each of them several seconds.

Each is a real process, with its own environment, signals and exit. It imports swarmpulse and hivemind by itself.
A request is a line of JSON on standard input, and its answer the new process's ID.
"""

import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import sys
import tempfile
import types
from pathlib import Path

PRELOADED = [
    "torch._dynamo",
    "torch.distributed",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "peft",
    "pydantic.v1",
    "scipy.optimize",
    "cryptography.hazmat.primitives.asymmetric.rsa",
    "rich.live",
    "rich.table",
    "pyarrow.parquet",
]


def next_child():
    """Returns its request in each new process, and never in the server."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        request = json.loads(line)
        if not (child := os.fork()):
            return request
        print(child, flush=True)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        Path(request["exit"]).write_text(f"{code}\n")
        os._exit(0)
    os._exit(0)


def become(request):
    for descriptor, path in enumerate([os.devnull, request["out"], request["err"]]):
        os.dup2(opened := os.open(path, os.O_RDWR | os.O_APPEND), descriptor)
        os.close(opened)
    os.chdir(request["cwd"])
    # Tests find a machine's processes by the TMPDIR in /proc, which shows the memory that the process began with.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    temporary = os.fsencode(request["environment"]["TMPDIR"])
    ctypes.memmove(getenv(b"TMPDIR"), temporary, len(temporary))
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()


def run(first, *arguments):
    if first == "-m":
        sys.argv, sys.path[0] = list(arguments), os.getcwd()
        runpy._run_module_as_main(arguments[0])
        return
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-c":
        source, sys.argv, sys.path[0] = arguments[0], [first, *arguments[1:]], ""
    else:
        source, sys.argv, main.__file__ = Path(first).read_text(), [first, *arguments], first
        sys.path[0] = str(Path(first).resolve().parent)
    exec(compile(source, first, "exec"), vars(main))


if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    become(request := next_child())
    run(*request["arguments"])
