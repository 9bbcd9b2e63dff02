import random

import torch
from transformers.cache_utils import DynamicLayer

from safetune.compat.kv_cache import cache_with_room


def test_a_cache_with_room_gives_what_transformers_own_does_and_seldom_moves():
    draw, own, plain, moves = random.Random(0), DynamicLayer(), DynamicLayer(), 0
    for step in range(100):
        tokens, before = draw.choice([1, 1, 1, 3]), own.keys
        keys, values = torch.randn(3, 2, tokens, 4), torch.randn(3, 2, tokens, 5)
        with cache_with_room():
            found = own.update(keys, values)
        assert all(map(torch.equal, found, plain.update(keys, values)))
        moves += before is None or before.data_ptr() != own.keys.data_ptr()
        for layer in (own, plain) if step % 30 == 29 else ():
            layer.reorder_cache(torch.tensor([2, 0, 1]))
    assert moves < 20
