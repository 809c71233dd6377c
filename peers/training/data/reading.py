"""Reads a task's data, from its files to the pieces that are trained on and those that are held out."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from loguru import logger

from swarmpulse.peers.training.data.chats import Chat
from swarmpulse.peers.training.data.documents import documents_in, read_documents
from swarmpulse.peers.training.data.encoding import Encoder, Piece
from swarmpulse.peers.training.data.files import Splits
from swarmpulse.peers.training.data.findings import Findings
from swarmpulse.peers.training.data.formats import Text
from swarmpulse.peers.training.data.held_out import HeldOutPieces
from swarmpulse.peers.training.data.hub_dataset import HubDataset
from swarmpulse.peers.training.data.rows import Document
from swarmpulse.peers.training.data.shared_turns import SharedTurns
from swarmpulse.schemas.task import Task
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.progress_bar import LOG_PERIOD
from swarmpulse.swarm.sync.weight_sync import Sample

_IN_VALIDATION = "that are in the validation data too"


def built_in_documents() -> Iterator[Document]:
    """The Python language reference, which every Python carries for `help()`: about 450 kB of English."""
    from pydoc_data.topics import topics

    return (Text(text, is_last=True) for text in topics.values())


class DataReader:
    """One pass over a task's data. Its counts are complete once `pieces` is exhausted. Raises `ConfigError`."""

    def __init__(self, task: Task, files: Splits, make_encoder: Callable[[Findings], Encoder]) -> None:
        self.files = files
        self.documents = self.characters = 0
        self.findings = Findings()
        self.encoder = make_encoder(self.findings)
        self.dataset = HubDataset(task.data) if task.data.source == "dataset" else None
        self._samples = task.evaluation.samples if task.evaluation else 0
        self.held_out = HeldOutPieces(self._samples, task.sequence_length)
        self._choice = task.data
        self._has_validation = bool(
            files.validation or (self._samples and self.dataset and self.dataset.has_validation)
        )

    def pieces(self) -> Iterator[Piece]:
        """The pieces to train on. The held-out ones are collected in `held_out` along the way."""
        pieces = self._counted(self._without_repeats(self._training(self.findings)))
        if self._has_validation:
            validation = self._counted((each, None) for each in self._validation(self.findings))
            yield from self.held_out.given(validation, pieces, self._skip_copy)
            if not self.held_out.documents:
                raise self._nothing_in("The validation data")
        else:
            yield from self.held_out.chosen_from(pieces)
        if self.documents <= self.held_out.documents:
            raise self._nothing_in("The data")

    def pieces_of_a_stream(self, documents: Iterable[Document] | None = None) -> Iterator[Piece]:
        """Like `pieces`, for data too large to read in full: nothing is held out, and chats are not deduplicated."""
        return self._counted((each, None) for each in documents or self._training(self.findings))

    def held_out_sequences(self) -> list[Sample]:
        """The samples to evaluate on. Each piece is encoded alone, so that none is packed with another."""
        rows = [row for piece in self.held_out.pieces for rows in self.encoder.samples([piece]) for row in rows]
        return rows[: self._samples]

    def warn_of_omissions(self, *, is_sample: bool = False) -> None:
        """Warns of data that was skipped, dropped or cut. With `is_sample`, cut chats are given as a percentage."""
        encoder, findings = self.encoder, self.findings
        if findings.skipped.counts:
            logger.warning("Skipped {:,} rows: {}.", findings.skipped.counts.total(), findings.skipped)
        if findings.dropped.counts:
            logger.warning("Dropped a part of {:,} rows: {}.", findings.dropped.counts.total(), findings.dropped)
        if self.files.validation and not self._samples and self._choice.source != "files":
            logger.warning("The validation files are held out, and unused. Add task.evaluation to measure on them.")
        if encoder.cut_chats or encoder.chats_without_room:
            cut, without_room = (
                f"about {100 * count / encoder.chats:.3g}% of the chats" if is_sample else f"{count:,} chats"
                for count in (encoder.cut_chats, encoder.chats_without_room)
            )
            logger.warning(
                "task.sequence_length, {}, cuts the answers of {} short, and leaves {} with none, which are "
                "skipped. Raise it to keep them whole.",
                encoder.length,
                cut,
                without_room,
            )

    def nothing_fits(self) -> ConfigError:
        return ConfigError(
            f"No sequence of {self.encoder.length} tokens has anything to learn. Raise task.sequence_length until the "
            "answers fit, or use a tokenizer that suits the text."
        )

    def _nothing_in(self, subject: str) -> ConfigError:
        why = f" Skipped: {self.findings.skipped}." if self.findings.skipped.counts else ""
        return ConfigError(f"{subject} holds no text to learn from.{why} Name files that do, or another model.")

    def _training(self, findings: Findings) -> Iterator[Document]:
        choice = self._choice
        if self.dataset is not None:
            return documents_in(self.dataset.rows(), str(choice.name), choice.text_field, findings)
        if choice.source == "builtin":
            return built_in_documents()
        return read_documents(self.files.train, choice.text_field, findings)

    def _validation(self, findings: Findings) -> Iterator[Document]:
        choice = self._choice
        if self._has_validation and not self.files.validation and self.dataset is not None:
            rows = self.dataset.rows(validation=True)
            return documents_in(rows, f"the validation split of {choice.name}", choice.text_field, findings)
        return read_documents(self.files.validation, choice.text_field, findings)

    @cached_property
    def _shared_turns(self) -> SharedTurns:
        """Indexes shared answers in an extra pass, at the first chat. A chat that will be skipped claims no answer."""
        training, validation = (
            (each for each in split(Findings()) if isinstance(each, Chat))
            for split in (self._training, self._validation)
        )
        return SharedTurns(
            (each if self._may_claim(each) else each._replace(answers=[]) for each in training), validation
        )

    def _may_claim(self, chat: Chat) -> bool:
        """Whether the template accepts the chat. All accept plain alternating turns, so only others are rendered."""
        roles = [each["role"] for each in chat.messages if each["role"] != "system"]
        is_plain = not chat.tools and roles == ["user", "assistant"] * (len(roles) // 2)
        has_calls = any("tool_calls" in each for each in chat.messages)
        return (is_plain and not has_calls) or self.encoder.can_render(chat)

    def _without_repeats(self, documents: Iterator[Document]) -> Iterator[tuple[Document, int | None]]:
        """Each document with its `Piece.group`, less the answers that another chat or the validation data has."""
        for document in documents:
            if isinstance(document, Text):
                yield document, None
            elif self._shared_turns.is_in_validation(document):
                self.findings.skip(_IN_VALIDATION)
            elif chat := self._shared_turns.without_repeats(document):
                yield chat, self._shared_turns.group_of(document)
            else:
                self.findings.skip("whose answers are learnt in a longer chat")

    def _counted(self, documents: Iterable[tuple[Document, int | None]]) -> Iterator[Piece]:
        told_at = time.monotonic()
        for piece in self.encoder.pieces(documents):
            self.documents += piece.is_first
            self.characters += len(piece.text)
            yield piece
            if time.monotonic() - told_at > LOG_PERIOD:
                told_at = time.monotonic()
                place = printable(self.findings.place)
                logger.info("Read {:,} million characters so far, up to {}.", self.characters // 10**6, place)

    def _skip_copy(self, piece: Piece) -> None:
        self.documents -= piece.is_first and piece.is_last
        self.findings.skip(_IN_VALIDATION)
