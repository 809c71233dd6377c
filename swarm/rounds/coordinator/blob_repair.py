"""Restores damaged blobs of a sparse run's model and data. A shard that nobody has is skipped."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import safetensors.torch

from swarmpulse.schemas.chain import ModelInfo
from swarmpulse.schemas.stored import WEIGHTS_FILE
from swarmpulse.swarm.network.subscriber import coordinators
from swarmpulse.swarm.protocol.addresses import peer_id_in
from swarmpulse.swarm.protocol.blobs import BlobStore, Bytes, MissingBlob, digest_of
from swarmpulse.swarm.rounds.chain.files import blobs_in, blobs_of_model, shards_of
from swarmpulse.swarm.rounds.chain.salvage import note_damage
from swarmpulse.swarm.rounds.dealing.dealer import LostShards
from swarmpulse.swarm.runtime.errors import SwarmpulseError
from swarmpulse.swarm.runtime.worker import Worker
from swarmpulse.swarm.sync.kept_models import CHAIN_FOLDER, KeptModels
from swarmpulse.swarm.sync.model_keeper import KeeperContext

_PERIOD = 60.0
_TIMEOUT = 20.0
_AT_ONCE = 8


class _FilteredStore(BlobStore):
    """A store that writes only the `wanted` blobs, so that rebuilding a payload restores just the missing ones."""

    def __init__(self, folder: Path, wanted: set[str]) -> None:
        super().__init__(folder)
        self._wanted = wanted

    def put(self, content: Bytes) -> str:
        digest = digest_of([content])
        return super().put(content) if digest in self._wanted else digest


class BlobRepair:
    """Restores missing blobs in a thread, once a minute and after `look`. Any thread may read `lost` and `warnings`."""

    def __init__(self, context: KeeperContext) -> None:
        self.lost: LostShards | None = None
        self.warnings: list[str] = []
        self._context = context
        self._state_dir = context.folder.path
        self._store = blobs_in(self._state_dir / CHAIN_FOLDER)
        self._model: tuple[str, ModelInfo] | None = None
        self._remade: set[str] = set()  # remaking shards is as slow as the first start, so each gets one try
        self._worker = Worker("blob repair", self._turn)
        self._worker.start()

    def look(self, digest: str, info: ModelInfo) -> None:
        self._model = digest, info
        self._worker.nudge()

    def close(self) -> None:
        self._worker.close()

    def _turn(self) -> float:
        if self._model is None:
            return _PERIOD
        digest, info = self._model
        ways: dict[str, Callable[[ModelInfo, set[str]], None]] = {
            "another node": self._fetch,
            "a checkpoint": self._copy_from_checkpoints,
            "the organiser's files": self._read_data_again,
        }
        missing = self._missing(digest, info)
        for source, way in ways.items():
            if missing and not self._worker.closing:
                way(info, missing)
                before, missing = missing, self._missing(digest, info)
                if mended := len(before - missing):
                    files = "file" if mended == 1 else "files"
                    note_damage(self._state_dir, f"{mended:,} damaged {files} of the run came back from {source}.")
        self._give_up_on(info, missing)
        return _PERIOD

    def _missing(self, digest: str, info: ModelInfo) -> set[str]:
        needed = set(blobs_of_model(digest, info))
        with suppress(MissingBlob):
            needed.update(shards_of(self._store, info))
        return needed - self._store.names()

    def _fetch(self, info: ModelInfo, missing: set[str]) -> None:
        context = self._context
        node = context.node
        memory = context.folder.memory
        others = [*coordinators(context.run, context.spec).values(), *map(peer_id_in, memory.initial_peers)]
        for source in dict.fromkeys([*others, *map(peer_id_in, node.neighbours())]):
            wanted = sorted(missing - self._store.names()) if source != node.id else []
            for start in range(0, len(wanted), _AT_ONCE):
                batch = wanted[start : start + _AT_ONCE]
                if "failed" in node.fetch_blobs(source, node.id, batch, self._store.folder, _TIMEOUT):
                    break

    def _copy_from_checkpoints(self, info: ModelInfo, missing: set[str]) -> None:
        filtered = _FilteredStore(self._store.folder, missing)
        filtered.put_message(info)
        for checkpoint in KeptModels(self._state_dir).resumable().values():
            with suppress(OSError, KeyError, safetensors.SafetensorError):
                for name in info.files:
                    filtered.put_payload((checkpoint / name).read_bytes())
                if not missing.isdisjoint(info.constants.parts):
                    tensors = safetensors.torch.load_file(checkpoint / WEIGHTS_FILE) if info.frozen else {}
                    constants = {name: tensors[name] for each in info.frozen for name in each.names}
                    filtered.put_payload(safetensors.torch.save(constants))

    def _read_data_again(self, info: ModelInfo, missing: set[str]) -> None:
        if info.start is None or info.start.corpus is None or missing <= self._remade:
            return
        self._remade |= missing
        with suppress(SwarmpulseError):  # the organiser need not have kept the data files
            self._context.task_work.remake_shards(_FilteredStore(self._store.folder, missing))

    def _give_up_on(self, info: ModelInfo, missing: set[str]) -> None:
        corpus = info.start.corpus if info.start else None
        shards: list[str] = []
        with suppress(MissingBlob):
            shards = shards_of(self._store, info)
        numbers = frozenset(number for number, digest in enumerate(shards) if digest in missing)
        lost = LostShards(corpus, self._context.spec.task.seed, numbers) if corpus and numbers else None
        warnings = []
        if lost is not None:
            named = ", ".join(map(str, sorted(numbers)[:_AT_ONCE])) + ", ..." * (len(numbers) > _AT_ONCE)
            outcome = "no data is left to train on" if lost.are_all else "its sequences are skipped"
            warnings.append(
                f"Of the data's {len(shards):,} shards, number {named} is damaged and nobody has a copy, so {outcome}. "
                "Start the coordinator again with the run's first files, or restore its steps folder."
            )
        if others := missing - set(shards):
            warnings.append(
                f"The file {min(others)} of the run's model or data is damaged, and nobody has a copy. "
                "Restore the coordinator's steps folder."
            )
        for warning in set(warnings) - set(self.warnings):
            note_damage(self._state_dir, warning)
        self.lost, self.warnings = lost, warnings
