"""Logging is state of the whole process, so each case has a process of its own."""

import re

import pytest

pytestmark = pytest.mark.floors
UNTOUCHED = """
import logging
from loguru import logger
seen = []
logger.remove()
logger.add(seen.append, format="{message}")
before = list(logging.root.handlers), logging.root.level
import swarmpulse
swarmpulse.join, swarmpulse.coordinate, swarmpulse.setup_logging, swarmpulse.TrainState
logger.debug("mine")
assert (seen, before) == (["mine\\n"], (logging.root.handlers, logging.root.level))
"""
RANK = """
import logging, sys
import swarmpulse, swarmpulse.swarm.runtime.logs
from loguru import logger
from tqdm import tqdm
swarmpulse.swarm.runtime.logs.ROTATE_AT = 20_000
swarmpulse.setup_logging(file="logs/train.log")
def speak():
    logger.debug("a detail")
    logger.info("from the first rank")
    logger.bind(all_ranks=True).info("from every rank")
speak()
logging.getLogger("hivemind.dht").warning("hivemind speaks")
logging.getLogger("transformers.trainer").info("transformers speaks")
secret = "".join(["hun", "ter2"])
try:
    int(None, secret)
except TypeError:
    logger.exception("it failed")
with tqdm(total=2, desc="BAR"):
    logger.info("beside a bar")
for number in range(500):
    logger.bind(all_ranks=True).info("line {}", number)
"""


def test_importing_changes_nobodys_logging(machine):
    assert machine.python("-c", UNTOUCHED).wait() == 0


def test_two_ranks_share_a_rotating_file(machine):
    (machine.folder / "train.py").write_text(RANK)
    first, second = (machine.python("train.py", RANK=rank, LOGURU_LEVEL="DEBUG") for rank in "01")
    assert (first.wait(), second.wait()) == (0, 0)
    assert re.search(r"INFO +\S+ rank 0 train.py:10:speak from the first rank", first.err)
    assert "rank 1 train.py:11:speak from every rank" in second.err
    for text in "a detail", "from the first rank", "hivemind speaks", "transformers speaks", "beside a bar":
        assert (first.err.count(text), second.err.count(text)) == (1, 0)
    assert "TypeError" in first.err and "hunter2" not in first.err
    assert "BAR" in first.err and not re.search("BAR.*beside a bar", first.err)
    files = list(machine.folder.glob("logs/train.log*"))
    assert len(files) > 2
    written = re.findall(r"^\S+ \S+ INFO .* rank (\d) \S+ line (\d+)$", "".join(f.read_text() for f in files), re.M)
    assert sorted(written) == sorted((rank, str(number)) for rank in "01" for number in range(500))
