import zlib

import pytest
import torch

from surefoot import ConfigError
from surefoot.checkpoint.checksums import piece_checksum, whole_checksums
from surefoot.distributed.sharding import Ranks


def ranks_of(size):
    return [type("Rank", (Ranks,), {"tp_rank": rank, "size": size})() for rank in range(size)]


@pytest.mark.parametrize("size", range(1, 10))
def test_every_column_has_one_owner_and_every_rank_has_some(size):
    for width in range(size, 200):
        owned = [range(width)[rank.shard(width).own] for rank in ranks_of(size)]
        assert all(owned) and [column for columns in owned for column in columns] == list(range(width))


@pytest.mark.parametrize(("heads", "key_heads"), [(9, 3), (32, 8), (16, 2), (14, 2), (20, 20), (8, 1)])
def test_a_ranks_heads_divide_evenly_among_its_key_heads(heads, key_heads):
    for size in range(1, heads + 1):
        owned = []
        for rank in ranks_of(size):
            shard = rank.shard_heads(heads, key_heads)
            own, keys = range(heads)[shard.heads.own], range(key_heads)[shard.shared]
            assert [head * key_heads // heads for head in own] == [key for key in keys for _ in own[:: len(keys)]] != []
            owned += own
        assert owned == list(range(heads))
    with pytest.raises(ConfigError, match=f"only {heads} heads"):
        ranks_of(heads + 1)[0].shard_heads(heads, key_heads)


def test_the_checksum_of_a_tensor_is_that_of_its_pieces():
    tensor = torch.arange(7000.0).view(70, 100)
    pieces = [piece_checksum("name", tensor[rows], rows.start) for rows in (slice(9, 70), slice(0, 9), slice(0, 9))]
    assert whole_checksums(pieces) == [("name torch.float32", zlib.crc32(tensor.numpy()))]
