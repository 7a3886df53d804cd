"""ptq.json: what a checkpoint holds, and the checks that it is whole."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, ValidationError

from ptq.checkpoint import origins
from ptq.errors import PtqError, explained
from ptq.files import is_inside, sha256
from ptq.layers.records import EmbeddingRecord, LayerRecord, ModelRecord
from ptq.models.architecture import Architecture
from ptq.outputs import MANIFEST
from ptq.recipe.settings import Strict

FORMAT_VERSION = 3
"""The version of the checkpoint format that `save` writes.

`schemas/` has each version's frozen JSON Schema, and a test checks the records against the latest.
Each version has only added fields, whose defaults give the earlier version's behaviour.
"""
FILE_WARNING = (
    "calibration also warned of its files or data. That is left out here, as it names them"
)
# How formats 1 and 2 worded the warnings that name a user's files.
_NAMES_FILES = re.compile(
    r"--(samples|encoding|column|model)|^skipped \d+ files|several splits|is large, so|metadata"
    r"|adapter|whole processor|embedding cosine for|pooling files|[/\\]"
)


def _inside_the_folder(name: str) -> str:
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts or set(name) & set("\\:\0"):
        raise ValueError(f"{name!r} is not a file inside the checkpoint")
    return name


FileName = Annotated[str, AfterValidator(_inside_the_folder)]


class StoredFile(Strict):
    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "StoredFile":
        return cls(bytes=path.stat().st_size, sha256=sha256(path))


class StoredLayer(LayerRecord):
    dtype: str
    """The float dtype that the layer stands for."""


class StoredEmbedding(EmbeddingRecord):
    dtype: str


class Manifest(ModelRecord):
    """The contents of ptq.json."""

    format_version: int
    ptq_version: str
    architecture: Architecture | None
    """None if the checkpoint has to be loaded into a model that the user builds."""
    layers: dict[str, StoredLayer]
    embeddings: dict[str, StoredEmbedding] = {}  # noqa: RUF012 (pydantic copies it)
    tied: dict[str, str]
    """Tensors that are stored under another name: alias to stored name."""
    tensor_files: dict[FileName, StoredFile]
    other_files: tuple[FileName, ...]
    """The config, the tokenizer and the like. Users may edit these, so loading checks none."""
    written: dict[FileName, str] = {}  # noqa: RUF012
    """The SHA-256 that each of `other_files` was written with, so that no edit is overwritten."""
    buffer_state: dict[str, dict[str, bool | int | float]] = {}  # noqa: RUF012
    """For each module with buffers that it derives itself, the numbers that go with them."""

    @property
    def digests(self) -> list[str]:
        """What tells this checkpoint from any other."""
        return [file.sha256 for file in self.tensor_files.values()]

    @property
    def own_files(self) -> set[str]:
        """The files that ptq wrote. The folder may also hold files that the user has put there."""
        return {MANIFEST, *self.tensor_files, *self.other_files}


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not folder.exists():
        raise PtqError(f"the checkpoint {folder} does not exist")
    _refuse_links_out(folder, MANIFEST)
    if not path.is_file():
        raise PtqError(f"{folder} is not a ptq checkpoint: it has no {MANIFEST}")
    with explained(f"{path} is damaged or truncated"):
        fields = json.loads(path.read_bytes())
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise PtqError(f"{path} is damaged: it has no valid format_version")
    if version > FORMAT_VERSION:
        raise PtqError(
            f"{folder} has format version {version}, from a newer ptq; this one reads up to "
            f"version {FORMAT_VERSION}. Upgrade ptq."
        )
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise PtqError(f"{path} is damaged: {place}: {problem['msg']}") from None
    if version < 3:  # these stored private things, which must not pass on into what is made of them
        public = (FILE_WARNING if _NAMES_FILES.search(text) else text for text in manifest.warnings)
        manifest = manifest.model_copy(update={"warnings": tuple(dict.fromkeys(public))})
    if manifest.provenance.source is None:
        origin = manifest.provenance.model_copy(update={"source": origins.recall(manifest.digests)})
        manifest = manifest.model_copy(update={"provenance": origin})
    return manifest


def _refuse_links_out(folder: Path, name: str) -> None:
    with explained(f"cannot read {folder / name}"):
        inside = is_inside(folder / name, folder)
        (folder / name).exists()
    if not inside:
        raise PtqError(f"{folder / name} is a link out of the checkpoint. Copy the files: cp -rL")


def check_files(folder: Path, manifest: Manifest, contents: bool = True) -> None:
    """Refuse a checkpoint with a file missing, cut short or, if `contents`, altered."""
    for path in folder.iterdir():  # a config or a tokenizer is read whether it is listed or not
        if path.suffix in (".json", ".txt", ".model", ".jinja", ".py"):
            _refuse_links_out(folder, path.name)
    for name in (*manifest.tensor_files, *manifest.other_files):
        _refuse_links_out(folder, name)
        if not (folder / name).is_file():
            raise PtqError(f"the checkpoint is incomplete: {folder / name} is missing")
    for name, stored in manifest.tensor_files.items():
        path = folder / name
        with explained(f"cannot read {path}", OSError):
            if (size := path.stat().st_size) != stored.bytes:
                problem = "truncated" if size < stored.bytes else "damaged"
                raise PtqError(f"{path} is {problem}: {size:,} bytes instead of {stored.bytes:,}")
            if contents and StoredFile.of(path) != stored:
                raise PtqError(f"{path} is damaged: its checksum is not the one in {MANIFEST}")
