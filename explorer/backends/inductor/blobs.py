"""The library and the weights that a build stores, which the file's parts are named after."""

import dataclasses
from typing import Any

from explorer.capture import file_parts
from explorer.capture.observation import Observation, WeightOrigin
from explorer.record.codegen import Blob
from explorer.record.graph import Partition
from explorer.record.run import Record


def record_blobs(observation: Observation, partition_id: str, result: Any) -> None:
    """`result` is the partition's `PreprocessResult`, once the backend has finished with them all.

    CUDA then has one store for all partitions, with an entry for each weight. A partition's own
    keys are those that its bytes name.
    """
    record, store = observation.record, result.data_store_output
    partition = next(each for each in record.partitions if each.id == partition_id)
    origins = dict(observation.artefacts.weight_origins)
    blobs = []
    for file, entries in file_parts.entries_by_file(store).items():
        for key, entry in entries.items():
            if key.encode() in result.processed_bytes:
                kind = "shared library" if key.endswith("_so_blob") else "weights"
                blobs.append(Blob(key, kind, len(store.buffers[entry.buffer_index]), file))
                whole = (f"{partition.id} {kind}", partition.op_ids)
                origins[key] = _one_weight(record, partition, key) or whole
    observation.keep(weight_origins=origins)
    record.codegen = tuple(
        dataclasses.replace(each, blobs=tuple(blobs)) if each.partition == partition_id else each
        for each in record.codegen
    )


def _one_weight(record: Record, partition: Partition, key: str) -> WeightOrigin | None:
    """CUDA's key for a weight ends in its name."""
    name = key.rpartition(":")[2]
    own = (each for each in record.constants if each.method == partition.method)
    return next(((name, each.op_ids) for each in own if each.name == name), None)
