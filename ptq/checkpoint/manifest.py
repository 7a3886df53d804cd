"""ptq.json: what a checkpoint holds, and the checks that it is whole."""

import hashlib
import json
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, ValidationError

from ptq.errors import PtqError, explained
from ptq.layers.records import EmbeddingRecord, LayerRecord, ModelRecord
from ptq.models.architecture import Architecture
from ptq.recipe.settings import Strict

MANIFEST = "ptq.json"
FORMAT_VERSION = 2
"""The version of the checkpoint format that `save` writes.

`schemas/` has each version's frozen JSON Schema, and a test checks the records against the latest.
Format 2 only adds fields. A format 1 manifest needs no conversion: they take their defaults, which
give format 1's behaviour.
"""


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
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(bytes=path.stat().st_size, sha256=digest)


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
    """The config, the tokenizer and the like. Users may edit these, so they have no checksum."""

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
        return Manifest.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise PtqError(f"{path} is damaged: {place}: {problem['msg']}") from None


def _refuse_links_out(folder: Path, name: str) -> None:
    """Raise if the file `name` resolves, through links, to a place outside the folder."""
    with explained(f"cannot read {folder / name}"):
        inside = (folder / name).resolve().is_relative_to(folder.resolve())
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
