"""The one rule for every output: ptq replaces only what ptq wrote.

Each output records its files with their SHA-256: a checkpoint in its manifest, any other folder in
`RECORD`, and a single file in the `SEAL` near its start. A second run replaces the recorded files
and keeps all others. Anything else that is in the way needs `overwrite`, and so does a recorded
file that has changed. An input is never replaced.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ptq.errors import PtqError, explained, listing
from ptq.files import PathLike, check_writable, data_file, hub_repository_of, sha256, staged

MANIFEST = "ptq.json"
RECORD = "ptq-export.json"
SEAL = f"ptq-sha256:{'0' * 64}:{'0' * 64}"
"""A single file's writer puts this text near its start. `Output.written` then fills in the digest
of the bytes that follow it, and that of any `data_file`."""
_SEALED = re.compile(rb"ptq-sha256:([0-9a-f]{64}):([0-9a-f]{64})")
_HEAD_BYTES = 4096

_MODEL_SUFFIXES = {".onnx", ".ort", ".safetensors", ".sft", ".gguf", ".ggml", ".vmfb", ".irpa"}
_MODEL_SUFFIXES |= {".pt", ".pt2", ".pte", ".pth", ".ckpt", ".bin", ".pkl", ".npz", ".npy", ".h5"}
_MODEL_SUFFIXES |= {".mlir", ".engine", ".plan", ".trt", ".mxr", ".tflite", ".pb", ".keras"}
_MODEL_SUFFIXES |= {".mlmodel", ".mlpackage", ".html", ".json", ".zip", ".tar", ".gz"}
# A loader reads these whoever wrote them, so another model's must not stay beside ours.
_SETTINGS_FILES = re.compile(
    r"((generation|tokenizer|processor|preprocessor|adapter)_)?config\.json|merges\.txt|vocab\.txt"
    r"|(special_tokens_map|added_tokens|vocab|modules)\.json|tokenizer\.(json|model)"
    r"|chat_template\.(json|jinja)"
)


class Kind(NamedTuple):
    """A kind of output."""

    name: str
    suffixes: tuple[str, ...] = ()
    """Those of a single file. A folder has none."""
    weights: str = ""
    """A regular expression for the files of a folder that its consumer loads as weights."""


_SHARDED = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
CHECKPOINT = Kind("checkpoint", weights=r"ptq(-\d{5})?\.safetensors")
REPORT = Kind("report", (".html", ".htm"))
ONNX = Kind("onnx", (".onnx",))
VMFB = Kind("IREE binary", (".vmfb",))
COMFYUI = Kind("comfyui", (".safetensors", ".sft"))
GGUF = Kind("gguf", (".gguf",))
OPTIMUM = Kind(
    "optimum", weights=r"(onnx/)?((en|de)coder_(with_past_)?)?model(_merged)?\.onnx(_data)?"
)
COMPRESSED_TENSORS = Kind("compressed-tensors", weights=_SHARDED)
QUANT_PARAMS = Kind("quant-params", weights=r"params\.safetensors|quant_params\.json")
EXPORTS = {k.name: k for k in (ONNX, OPTIMUM, COMPRESSED_TENSORS, QUANT_PARAMS, COMFYUI, GGUF)}


class Record(NamedTuple):
    """What an earlier run wrote into a folder."""

    kind: str
    files: dict[str, str | None]
    """Each file's name and digest. One with no digest counts as ptq's whatever it holds."""


@dataclass(frozen=True)
class Output:
    """A file or folder to write."""

    path: Path
    kind: Kind
    overwrite: bool = False
    inputs: tuple[Path, ...] = ()
    """The files that the work reads, or that the model came from."""

    @classmethod
    def at(cls, path: PathLike, kind: Kind, overwrite: bool) -> "Output":
        return cls(Path(path).expanduser(), kind, overwrite)

    def checked(self, inputs: Iterable[Path] = ()) -> "Output":
        """This output with more inputs. Call it before the work: it raises if it may not write."""
        output = replace(self, inputs=(*self.inputs, *inputs))
        with explained(f"cannot write {self.path}", OSError):
            output._in_the_way(None)
            output._check_place()
        return output

    @contextmanager
    def written(self) -> Iterator[Path]:
        """Yield a temporary path to write at. On success it is recorded, and put in place."""
        self.checked()
        with staged(self.path) as new:
            if not self.kind.suffixes:
                new.mkdir()
            yield new
            self._finish_file(new) if self.kind.suffixes else self._finish_folder(new)

    def _finish_file(self, new: Path) -> None:
        target, weights = self.path.resolve(), data_file(new)
        self._in_the_way(new)  # again, since the work may have taken hours
        if self.kind == VMFB:  # its bytes stay IREE's own, and its graph records it
            return
        _seal(new)
        if weights.exists() or data_file(target) in sealed_files(target):
            target.unlink(missing_ok=True)  # an old graph must never lie beside new weights
            data_file(target).unlink(missing_ok=True)
        if weights.exists():
            os.replace(weights, data_file(target))

    def _finish_folder(self, new: Path) -> None:
        if self.kind != CHECKPOINT:
            record = {"format": self.kind.name, "files": digests_in(new)}
            (new / RECORD).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        replaced = self._in_the_way(new)
        if self.path.is_dir():
            _link_all_but(replaced, self.path, new)

    def _in_the_way(self, new: Path | None) -> set[Path]:
        """The files that writing `new` does away with. Raises unless all of them may go.

        Before the work there is no `new`, and the answer is what can be known by then.
        """
        ours, others = self._at_file() if self.kind.suffixes else self._in_folder(new)
        _refuse_inputs(ours | others, self.inputs)
        if folders := [path for path in others if path.is_dir() and not path.is_symlink()]:
            raise PtqError(f"{folders[0]} is a folder, where a file has to be written")
        if others and not self.overwrite:
            raise self._refusal(
                listing(sorted(map(str, others)), 3),
                f"no {self.kind.name} output of ptq's records it as it is now",
            )
        return ours | others

    def _at_file(self) -> tuple[set[Path], set[Path]]:
        """What stands at a file's place: ptq's own files, and any others."""
        target = self.path.resolve() if self.path.is_symlink() else self.path
        places = [target, data_file(target)] if self.kind == ONNX else [target]
        existing = set(filter(os.path.lexists, places))
        if self.kind == VMFB and is_binary_of_its_graph(self.path):
            return existing, set()
        return (ours := existing & sealed_files(target)), existing - ours

    def _in_folder(self, new: Path | None) -> tuple[set[Path], set[Path]]:
        """Of the files in a folder that have to go: ptq's own, and any others."""
        if not self.path.is_dir():
            return set(), set()
        record = record_in(self.path)
        recorded, is_same_kind = record.files if record else {}, self._is_own(record)
        ours, others = set[Path](), set[Path]()
        for path in self.path.rglob("*"):
            name = path.relative_to(self.path).as_posix()
            is_folder = path.is_dir() and not path.is_symlink()
            collides = new and (new / name).exists() and not (is_folder and (new / name).is_dir())
            misleads = re.fullmatch(self.kind.weights, name) or (
                not record and _SETTINGS_FILES.fullmatch(name)
            )
            if name in recorded and not is_folder:
                is_intact = not recorded[name] or (
                    path.is_file() and sha256(path) == recorded[name]
                )
                (ours if is_same_kind and is_intact else others).add(path)
            elif collides or (misleads and not is_folder):
                others.add(path)
        return ours, others

    def _is_own(self, record: Record | None) -> bool:
        return record is not None and record.kind == self.kind.name

    def _check_place(self) -> None:
        path, kind = self.path, self.kind
        suffix = path.suffix.lower()
        names_a_format = suffix in _MODEL_SUFFIXES or (kind.suffixes and suffix[1:].isalpha())
        if names_a_format and suffix not in kind.suffixes:
            right = f"a {kind.suffixes[0]} file" if kind.suffixes else "a folder"
            raise PtqError(
                f"{path} would not be a {suffix} file: the {kind.name} output is {right}. "
                "Choose another name" + (", or another --format." if kind.name in EXPORTS else ".")
            )
        if hub_repository_of(path.absolute()) or hub_repository_of(path.resolve()):
            raise PtqError(f"will not write {path}, which is in the hub's cache")
        check_writable(path)
        if kind.suffixes:
            if path.name == "model.safetensors" and path.with_name("config.json").exists():
                raise PtqError(
                    f"will not write {path}: transformers would take it for that folder's model"
                )
        elif path.resolve() in (Path.cwd(), *Path.cwd().parents):
            raise PtqError(f"will not replace {path}, as it is the working directory or holds it")
        elif path.exists() and not path.is_dir():
            raise PtqError(f"will not replace {path}, which is a file, with a folder")
        elif any(path.glob("*")) and not (self.overwrite or self._is_own(record_in(path))):
            raise self._refusal(str(path), f"it holds files, and no {kind.name} output of ptq's")

    def _refusal(self, what: str, reason: str) -> PtqError:
        return PtqError(
            f"will not replace {what}: {reason}. Choose another place, or pass --overwrite "
            "(in Python, overwrite=True)."
        )


def onnx_kind(path: PathLike) -> Kind:
    """What an ONNX export to this path is: the graph itself, or IREE's binary of it."""
    return VMFB if Path(path).suffix.lower() in VMFB.suffixes else ONNX


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() in GGUF.suffixes and not path.is_dir()


def record_in(folder: Path) -> Record | None:
    """The folder's record. None if it has none that can be read."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if (folder / RECORD).is_file():
            fields = json.loads((folder / RECORD).read_bytes())
            return Record(fields["format"], {RECORD: None, **fields["files"]})
        fields = json.loads((folder / MANIFEST).read_bytes())
        names = (MANIFEST, *fields["tensor_files"], *fields["other_files"])
        return Record(CHECKPOINT.name, {n: fields.get("written", {}).get(n) for n in names})
    return None


def files_outside_outputs(folder: Path) -> Iterator[Path]:
    """The files in a folder, but for hidden ones, and those in ptq's outputs below it."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [n for n in folders if n[0] != "." and not record_in(Path(parent, n))]
        yield from (Path(parent, name) for name in names if name[0] != ".")


def digests_in(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): sha256(path) for path in files}


def sealed_files(path: Path) -> set[Path]:
    """The file and its `data_file`, each if it is still as the file's seal records it."""
    if not (seal := _seal_in(path)) or seal[1].decode() != sha256(path, start=seal.end()):
        return set()
    weights = data_file(path)
    return {path, weights} if weights.is_file() and seal[2].decode() == sha256(weights) else {path}


def graph_of(binary: Path) -> Path:
    """The ONNX file that an IREE binary was compiled from. It ends with the binary's digest."""
    return binary.with_name(f"{binary.name}.onnx")


def is_binary_of_its_graph(binary: Path) -> bool:
    if not (binary.is_file() and graph_of(binary).is_file()):
        return False
    digest = sha256(binary).encode()
    with graph_of(binary).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - len(digest)))
        return file.read() == digest


def _seal_in(path: Path) -> re.Match[bytes] | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return _SEALED.search(file.read(_HEAD_BYTES))


def _seal(path: Path) -> None:
    seal, weights = _seal_in(path), data_file(path)
    assert seal is not None, "the writer left the seal out"
    digests = [sha256(path, start=seal.end()), *([sha256(weights)] if weights.exists() else [])]
    with path.open("r+b") as file:
        file.seek(seal.start(1))
        file.write(":".join(digests).encode())


def _refuse_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Files are compared by device and inode, so links and other spellings of a path are caught."""

    def identity(path: Path) -> tuple[int, int]:
        return (status := path.stat()).st_dev, status.st_ino

    if existing := {identity(path): path for path in outputs if os.path.isfile(path)}:
        for path in filter(os.path.isfile, inputs):
            if output := existing.get(identity(path)):
                same = "" if output == path else f" ({path})"
                raise PtqError(
                    f"will not overwrite {output}, which is one of the inputs{same}. "
                    "Choose another place for the output."
                )


def _link_all_but(replaced: set[Path], old: Path, new: Path) -> None:
    """Carry the user's files, links and folders over into the folder that will replace `old`."""
    emptied = {
        folder
        for folder in {
            parent for path in replaced for parent in path.parents if old in parent.parents
        }
        if all(path in replaced for path in folder.rglob("*"))
    }

    def left_out(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name) in replaced | emptied]

    def link(source: str, destination: str) -> None:
        try:
            os.link(source, destination)
        except OSError:  # a file system without hard links
            shutil.copy2(source, destination)

    shutil.copytree(old, new, True, left_out, link, dirs_exist_ok=True)
