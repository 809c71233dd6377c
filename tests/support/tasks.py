"""The product's own trainer in a thread of the test's process, on a few numbered chats."""

import json
import threading

import torch

from support import LOOPBACK, PATIENCE
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.peers.training.trainer import Trainer
from swarmpulse.swarm.control.orders import Halt


def chat_task(folder, chats=60, learnable=True, **fields):
    answer = (lambda number: "the same answer") if learnable else (lambda number: f"it is {number**3 % 99_991:o}")
    rows = ({"prompt": f"q{number}", "completion": answer(number)} for number in range(chats))
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"source": "organiser", "files": [str(folder / "chats.jsonl")]}
    task = {"sync": {"method": "sparse"}, "data": data, "sequence_length": 48, "target_batch_size": 16}
    return task | {"optimizer": {"learning_rate": 0.01}} | fields


class Volunteer:
    """`seen` gets the number of each chat that it trains on."""

    def __init__(self, peer, **options):
        self.peer, self.seen, self._error = peer, [], None
        options = TrainerOptions(initial_peers=peer.join_line.split()[3], host_maddrs=LOOPBACK, **options)
        self.trainer = Trainer(peer, peer.spec, options, torch.device("cpu"))
        self.trainer._base.get_input_embeddings().register_forward_hook(self._note)
        self._thread = threading.Thread(target=self._train, daemon=True)
        self._thread.start()

    def _note(self, module, arguments, output):
        digits = {ord(each) - 33: each for each in "0123456789"}  # the byte tokenizer begins with "!"
        self.seen += [int("".join(digits.get(token, "") for token in row) or -1) for row in arguments[0].tolist()]

    def _train(self):
        try:
            self.trainer.run()
        except BaseException as error:
            self._error = error

    def wait(self):
        """Returns why it ended."""
        self._thread.join(PATIENCE)
        assert not self._thread.is_alive()
        self.peer.close()
        if self._error is not None:
            raise self._error
        return self.peer.reason

    def close(self):
        self.peer.controller.causes.add(Halt("finished", "the test is over"))
        self.wait()
