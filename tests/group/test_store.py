import datetime

import pytest
import torch.distributed as dist


def test_the_notebooks_store_answers_as_torchs_own_does(ranks):
    def exercise(store):
        store.set("a", "1")
        with pytest.raises(RuntimeError):
            store.wait(["never"], datetime.timedelta(seconds=0.05))
        return [
            store.add("a", 2),
            store.check(["a"]),
            store.check(["a", "b"]),
            store.compare_set("a", "wrong", "4"),
            store.compare_set("a", "3", "5"),
            store.compare_set("b", "", "6"),
            store.multi_get(["a", "b"]),
            store.delete_key("a"),
            store.delete_key("a"),
            store.num_keys() > 0,
        ]

    ours = ranks(2).call(lambda: exercise(dist.group.WORLD.get_group_store()), ranks=0)
    assert ours == [exercise(dist.HashStore())]
