"""A site's one copy of a run's pretrained backbone, which arrives in chunks and survives restarts."""

from dataclasses import dataclass
from pathlib import Path

from fedtemper.deploy.protocol import RequestRejectedError, Transfer, Transferred
from fedtemper.runs.directory import Run
from fedtemper.storage import CorruptFileError, exists
from fedtemper.tensors import Tensors, compute_tensors_digest, read_tensors


@dataclass(frozen=True)
class BackboneStore:
    """The file is in `state_directory` during a run, and in the site's `run` directory after it.

    Attributes:
        run: The site's directory.
        state_directory: Its directory for the current run or evaluation.
        digest: Of the backbone's tensors, from the agreement.
    """

    run: Run
    state_directory: Path
    digest: str | None

    @property
    def _received_file(self) -> Path:
        return self.state_directory / self.run.backbone_file.name

    def receive_chunk(self, request: Transfer, tensors: Tensors) -> Transferred:
        """Append the chunk in `tensors` if it is the next one, and return how many bytes the site has."""
        is_query = "chunk" not in tensors  # chunks follow only if the site has no valid copy
        if exists(self._received_file) or (is_query and self._read_if_valid(self.run.backbone_file)):
            return Transferred(byte_count=request.file_size)
        partial_file = self._received_file.with_suffix(".partial")
        with partial_file.open("ab") as file:
            if not is_query and request.offset == file.tell():
                file.write(tensors["chunk"].numpy().tobytes())
            byte_count = file.tell()
        if byte_count >= request.file_size:
            if not self._read_if_valid(partial_file):
                partial_file.unlink()
                raise RequestRejectedError(
                    "disk", "The backbone arrived damaged. Join again to repeat its transfer."
                )
            partial_file.replace(self._received_file)
        return Transferred(byte_count=byte_count)

    def load_weights(self) -> Tensors:
        if weights := self._read_if_valid(self._received_file) or self._read_if_valid(self.run.backbone_file):
            return weights
        self._received_file.unlink(missing_ok=True)
        raise RequestRejectedError(
            "disk",
            f"The backbone in {self.run.path} is missing or damaged. Join again, and have the coordinator "
            "serve again, which sends it.",
        )

    def move_to_run(self) -> None:
        if exists(self._received_file):
            self._received_file.replace(self.run.backbone_file)

    def _read_if_valid(self, path: Path) -> Tensors | None:
        try:
            weights = read_tensors(path)[0] if exists(path) else {}
        except CorruptFileError:
            return None
        return weights if compute_tensors_digest(weights) == self.digest else None
