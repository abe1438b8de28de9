"""Maps an identifier to a partition or shard, as Java's default partitioner does."""

from collections.abc import Iterable

import cython
from murmurhash2 import murmurhash2

_JAVA_SEED = 0x9747B28C
_MAX_DEFAULT_SHARDS = 12
_MIN_DEFAULT_SHARDS = 4


@cython.ccall
def compute_partition(key: bytes, partition_count: cython.longlong) -> cython.longlong:
    key_hash: cython.longlong = murmurhash2(key, _JAVA_SEED)
    return (key_hash & 0x7FFFFFFF) % partition_count


def compute_partitions(keys: Iterable[bytes], partition_count: int) -> list[int]:
    return [compute_partition(key, partition_count) for key in keys]


def choose_shard_count(input_partition_count: int) -> int:
    """Prefer a divisor of `input_partition_count`, so that keyed events need no repartitioning."""
    if input_partition_count <= _MAX_DEFAULT_SHARDS:
        return input_partition_count
    candidates = range(_MAX_DEFAULT_SHARDS, _MIN_DEFAULT_SHARDS - 1, -1)
    divisors = (count for count in candidates if input_partition_count % count == 0)
    return next(divisors, _MAX_DEFAULT_SHARDS)
