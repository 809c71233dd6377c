"""Putting a folder on the Hugging Face hub, which keeps every upload for ever unless it is told otherwise."""

import hashlib
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.hf_api import LFSFileInfo
from loguru import logger
from pydantic import TypeAdapter

from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.schemas.stored import ADAPTER_CONFIG_FILE, ADAPTER_FILE, ADAPTER_FOLDER
from swarmpulse.swarm.runtime.errors import SwarmpulseError, gist
from swarmpulse.swarm.runtime.progress_bar import format_size
from swarmpulse.swarm.runtime.proxies import proxy_hint

Sizes = dict[str, int]
"""File sizes by SHA-256."""

_SIZES = TypeAdapter(Sizes)
_MOST_UNDELETED = 10 * 10**9  # a tenth of the free storage
# Files of an earlier upload that transformers would load in place of the new ones.
_REPLACED = ["model.safetensors*", "model-*.safetensors", ADAPTER_FILE, ADAPTER_CONFIG_FILE]
_OF_A_MERGED_MODEL = ["config.json", f"{ADAPTER_FOLDER}/*"]


def upload(folder: Path, repo: str, message: str, database: Database, *, public: bool, provisional: bool) -> str:
    """Uploads the folder and returns its URL. Only a `provisional` upload's weights are deleted after the next one."""
    try:
        api = HfApi()
        created = api.create_repo(repo, private=not public, exist_ok=True)
        uploads = _ProvisionalUploads(api, created.repo_id, database)
        uploads.before(folder, provisional=provisional)
        api.upload_folder(
            repo_id=created.repo_id,
            folder_path=folder,
            commit_message=message,
            ignore_patterns=".publish-*",
            delete_patterns=_REPLACED + _OF_A_MERGED_MODEL * (folder / ADAPTER_FILE).exists(),
        )
        uploads.after()
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise SwarmpulseError(
            f"Cannot upload to {repo}: {gist(error)} Check the connection, and that `hf auth login` may write there."
            + proxy_hint()
        ) from None
    return str(created)


class _ProvisionalUploads:
    """Tracks in the run's database the weights that provisional uploads have added, to delete them once superseded."""

    def __init__(self, api: HfApi, repo: str, database: Database) -> None:
        self._api = api
        self._repo = repo
        self._database = database
        self._note = f"provisional uploads to {repo}"
        self._added = _SIZES.validate_json(database.noted(self._note) or "{}")
        self._coming: Sizes = {}

    def before(self, folder: Path, *, provisional: bool) -> None:
        """Records the weights before they are sent, so that those of an interrupted upload are deleted later too."""
        if provisional or self._added:
            self._coming = {_sha256(file): file.stat().st_size for file in folder.rglob("*.safetensors")}
        if not provisional:
            self._keep({sha: size for sha, size in self._added.items() if sha not in self._coming})
            return
        stored = self._stored()
        added = {sha: size for sha, size in self._added.items() if sha in stored}  # the others never arrived
        self._keep(added | {sha: size for sha, size in self._coming.items() if sha not in stored})
        if (undeleted := sum(added.values()) - sum(self._coming.values())) > _MOST_UNDELETED:
            raise ValueError(
                f"{format_size(undeleted)} of earlier checkpoints there could not be deleted, so only the last is sent."
            )

    def after(self) -> None:
        superseded = self._added.keys() - self._coming.keys()
        if not superseded:
            return
        try:
            files = [file for sha, file in self._stored().items() if sha in superseded]
            self._api.permanently_delete_lfs_files(self._repo, files, rewrite_history=False)
        except Exception as error:  # as above
            logger.warning("The weights of earlier checkpoints still take room in {}: {}", self._repo, gist(error))
            return
        self._keep({sha: size for sha, size in self._added.items() if sha not in superseded})

    def _stored(self) -> dict[str, LFSFileInfo]:
        try:
            return {each.file_oid: each for each in self._api.list_lfs_files(self._repo)}
        except HfHubHTTPError as error:
            if error.response.status_code != 404:  # a server without LFS storage has no such list
                raise
            return {}

    def _keep(self, added: Sizes) -> None:
        if added != self._added:
            self._added = added
            self._database.note(self._note, _SIZES.dump_json(added).decode())


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
