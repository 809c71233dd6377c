"""How many sequences a peer takes at once, and whether it recomputes activations to save memory."""

from swarmpulse.peers.training.memory import Footprint

_HEADROOM = 0.85
_QUICK = 0.5  # seconds. A longer batch gains no speed, and delays steps, pauses and stops
_BATCHES_IN_A_STEP = 4


class MicroBatch:
    """The micro-batch size. Unless one is `given`, it starts at 1 and doubles while a batch fits and is quick."""

    def __init__(self, given: int | None, target_batch_size: int, footprint: Footprint, memory: int) -> None:
        self.size = min(given or 1, target_batch_size)
        self.checkpointing = footprint.total(1, checkpointing=False) > _HEADROOM * memory
        self._may_grow = given is None
        self._footprint = footprint
        self._memory = memory

    def note_batch(self, sequences: int, seconds: float, target_batch_size: int) -> None:
        """Doubles the size if it may. A step stays several batches long, so that other peers can contribute."""
        doubled = 2 * self.size
        fits = self._footprint.total(doubled, checkpointing=self.checkpointing) <= _HEADROOM * self._memory
        is_wanted = sequences == self.size and seconds < _QUICK and doubled * _BATCHES_IN_A_STEP <= target_batch_size
        self.size = min(doubled if self._may_grow and fits and is_wanted else self.size, target_batch_size)

    def shrink(self) -> bool:
        """After running out of memory: halves the size or, at 1, turns on checkpointing. False if neither is left."""
        self._may_grow = False
        if self.size == 1 and self.checkpointing:
            return False
        self.checkpointing |= self.size == 1
        self.size = max(1, self.size // 2)
        return True
