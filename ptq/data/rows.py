"""The rows of table files and of `datasets` data sets."""

import json
import math
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ptq.data import streams
from ptq.data.delimited import delimited_rows
from ptq.data.json_rows import json_rows
from ptq.data.portions import Portion
from ptq.data.sampling import DataOptions, spread
from ptq.errors import PtqError, explained, listing, needing, warn

Row = Mapping[str, Any]
POOL_ROWS = 10_000
"""How many rows of a data set the samples are drawn from, unless more are asked for."""
_MOST_SHARDS, _MOST_ROW_GROUPS = 32, 64


class ClassLabel(NamedTuple):
    """A label that is stored as an index into the data set's own list of classes."""

    number: int
    names: Sequence[str]


def file_rows(portion: Portion, options: DataOptions) -> Iterable[Row]:
    suffix = streams.suffix_of(portion.path)
    if suffix == ".parquet":
        return _parquet_rows(portion, options)
    encoding = streams.encoding_of(portion.path, options)
    if suffix in (".csv", ".tsv"):
        return portion.thinned(delimited_rows(portion.path, encoding, options.column), options)
    return json_rows(portion, encoding, options)


def _parquet_rows(portion: Portion, options: DataOptions) -> Iterator[Row]:
    with needing("datasets", f"reading {portion.path}"):
        from pyarrow.parquet import ParquetFile

    with (
        explained(f"cannot read {portion.path} as Parquet"),
        ParquetFile(portion.path, buffer_size=2**20, pre_buffer=False) as file,
    ):
        written = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        classes = _class_names(written.get("info", {}).get("features", {}))
        share, count = portion.share, file.num_row_groups
        groups = spread(count, max(_MOST_ROW_GROUPS, math.ceil(share * count)), options.seed)
        chance, generator = share * count / max(1, len(groups)), random.Random(options.seed)
        for batch in file.iter_batches(256, groups):
            kept = batch.filter([generator.random() < chance for _ in range(len(batch))])
            yield from (_from_arrow(row, classes) for row in kept.to_pylist())


def dataset_rows(options: DataOptions, count: int) -> Iterator[Row]:
    """Rows of `name[:config][:split]`, or of a folder that `save_to_disk` wrote."""
    name, config, split = (*options.data.split(":", 2), "", "")[:3]
    name = os.path.expanduser(name)
    with needing("datasets", f"{options.data!r} is not a file. To read it as a data set, ptq"):
        import datasets

    with explained(
        f"{options.data!r} is not a file or a folder, and it did not load as a data set"
    ):
        if streams.is_saved_dataset(Path(name)):
            splits, split = datasets.load_from_disk(name), split or config
            splits = splits if isinstance(splits, dict) else {split or "train": splits}
        else:
            splits = datasets.load_dataset(name, config or None, streaming=True)
        if not split and ("train" in splits or len(splits) == 1):
            split = "train" if "train" in splits else next(iter(splits))
        if split not in splits:
            choices = listing(list(splits))
            raise PtqError(f"choose a split of {name} as {name}:{config}:SPLIT, from {choices}")
        rows = splits[split].with_format(None)
        classes = _class_names(rows.features.to_dict() if rows.features else {})
        for column, feature in dict(rows.features or {}).items():
            if isinstance(feature, datasets.Audio | datasets.Image):  # only those drawn are decoded
                rows = rows.cast_column(column, type(feature)(decode=False))
        pool = max(POOL_ROWS, 4 * count)
        if options.shuffle and isinstance(rows, datasets.Dataset):
            rows = rows.select(spread(len(rows), pool, options.seed))
        elif options.shuffle and not os.path.isdir(name):
            rows = _across_shards(rows, pool, options)
        yield from (_from_arrow(row, classes) for row in rows)


def _across_shards(rows: Any, pool: int, options: DataOptions) -> Iterator[Row]:
    """The first rows of shards from all over a streamed set. To read it all could take days."""
    shards = spread(rows.num_shards, _MOST_SHARDS, options.seed)
    each = -(-pool // len(shards))
    for index in shards:
        shard = iter(rows.shard(rows.num_shards, index))
        yield from islice(shard, each)
        if len(shards) < _MOST_SHARDS and next(shard, None) is not None:
            warn(
                f"{options.data} is streamed, so the samples come from the first {each:,} rows of "
                f"each of its {len(shards)} shards. To draw from every row, download it."
            )


def _class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """The classes of each column of labels, or of lists of labels, from a data set's features."""
    found = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, Mapping) and feature.get("_type") == "ClassLabel":
            found[column] = feature["names"]
    return found


def _from_arrow(row: Row, classes: Mapping[str, list[str]]) -> Row:
    def labelled(cell: Any, names: list[str]) -> Any:
        if isinstance(cell, list):
            return [labelled(each, names) for each in cell]
        return ClassLabel(cell, names) if isinstance(cell, int) and cell >= 0 else cell

    return {
        name: labelled(cell, classes[name]) if name in classes else _without_gaps(cell)
        for name, cell in row.items()
    }


def _without_gaps(cell: Any) -> Any:
    """Arrow gives each record of a column the keys of all, with None for those that it lacks."""
    if isinstance(cell, list) and cell and isinstance(cell[0], dict | list):
        return list(map(_without_gaps, cell))
    if isinstance(cell, dict):
        return {key: _without_gaps(value) for key, value in cell.items() if value is not None}
    return cell
