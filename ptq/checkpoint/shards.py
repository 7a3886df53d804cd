"""Writing tensors to safetensors files, with no more than one file's worth in memory."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from ptq.errors import explained
from ptq.execution.paging import release_memory


def write_shards(
    groups: Iterable[Mapping[str, Tensor]], single: Path, numbered: str, most_bytes: float
) -> dict[str, str]:
    """Write the tensors to the file `single`, or to several beside it if they exceed `most_bytes`.

    `numbered` is the pattern for those files' names, with `{index}` and `{count}` in it. The
    tensors of a group stay in one file. Returns the name of each tensor's file.
    """
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}

    def flush() -> None:
        write_tensors(pending, single.with_name(f"shard-{len(shards)}"))
        shards.append(list(pending))
        pending.clear()
        release_memory()

    size = 0
    for group in groups:
        added = sum(tensor.nbytes for tensor in group.values())
        if pending and added and size + added > most_bytes:
            flush()
            size = 0
        pending.update(group)
        size += added
    flush()
    files: dict[str, str] = {}
    for index, keys in enumerate(shards):
        name = numbered.format(index=index + 1, count=len(shards)) if shards[1:] else single.name
        single.with_name(f"shard-{index}").rename(single.with_name(name))
        files |= dict.fromkeys(keys, name)
    return files


def write_tensors(
    tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    storages, apart = set(), {}
    for name, tensor in tensors.items():  # safetensors refuses views that overlap
        storage = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
    path.touch()
    mode = path.stat().st_mode
    with explained(f"cannot write {path.name}"):
        save_file(apart, path, metadata or {"format": "pt"})
    path.chmod(mode)  # safetensors ignores the umask
