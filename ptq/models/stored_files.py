"""Finding a model's files, in a folder or on the hub."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from ptq.errors import PtqError, cause, explained, listing
from ptq.models import hub

SAFETENSORS = ("model.safetensors", "diffusion_pytorch_model.safetensors")
PICKLES = ("pytorch_model.bin", "diffusion_pytorch_model.bin")


def find_file(source: str, name: str, subfolder: str = "") -> Path | None:
    """One file of a model, downloaded if `source` is a hub id. None if the model has none."""
    if Path(source).is_dir():
        path = Path(source, subfolder, name)
        return path if path.is_file() else None
    from transformers.utils import cached_file

    try:
        offline, (repository, revision) = _is_only_in_cache(source), hub.split(source)
        found = cached_file(
            repository,
            name,
            revision=revision,
            subfolder=subfolder,
            _raise_exceptions_for_missing_entries=False,
            local_files_only=offline,
            _raise_exceptions_for_connection_errors=not offline,
        )
    except Exception as error:
        raise not_supplied(source, error) from error
    return Path(found) if found else None


@cache
def _is_only_in_cache(source: str) -> bool:
    """Whether a model has been downloaded before, and the hub cannot be reached now.

    Asking once saves a series of retries for each file that the model turns out not to have.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    repository, revision = hub.split(source)
    cached = [name for name in hub.DESCRIPTIONS if hub.cached(source, name)]
    try:
        for name in cached[:1]:
            get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
    except HfHubHTTPError as error:  # such as a gated model, without its token
        return error.response.status_code != 404
    except Exception:  # offline mode, or no connection
        return True
    return False


def not_supplied(source: str, error: BaseException) -> PtqError:
    """The error for a hub id that could not be downloaded."""
    return PtqError(
        f"{source!r} is not a local folder, and the hub did not supply it: "
        f"{cause(error.__cause__ or error)[:200]}"
    )


def read_json(source: str, name: str, subfolder: str = "") -> dict[str, Any] | None:
    """The object in one of a model's JSON files. None if the model has no such file."""
    if (path := find_file(source, name, subfolder)) is None:
        return None
    with explained(f"cannot read {path}"):
        return dict(json.loads(path.read_bytes()))


def mapped_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """A safetensors file's tensors by name. They are mapped into memory, and read only if used."""
    with explained(f"cannot read {path}"), safe_open(path, "pt") as file:
        yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118


def has_torch_weights(source: str) -> bool:
    """Whether transformers or diffusers would find weights. For a hub id, that downloads them."""
    return bool(find_file(source, "model_index.json") or find_weights(source))


def find_weights(
    source: str, names: Sequence[str] = (*SAFETENSORS, *PICKLES), subfolder: str = ""
) -> list[Path]:
    """The first of the files `names` that the model has, or that file's shards. Else empty."""
    for name in names:
        if single := find_file(source, name, subfolder):
            return [single]
        if index := read_json(source, f"{name}.index.json", subfolder):
            with explained(f"cannot read {name}.index.json of {source}"):
                shards = sorted(set(index["weight_map"].values()))
            files = {shard: find_file(source, shard, subfolder) for shard in shards}
            if lost := [shard for shard, file in files.items() if file is None]:
                raise PtqError(f"{source} lacks its shards {listing(lost)}")
            return [file for file in files.values() if file]
    return []
