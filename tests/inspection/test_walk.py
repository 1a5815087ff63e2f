"""Finding objects among the variables, without starting anything."""

import functools
import random
import time
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler

from nbdist.rank.state import walk


def paths(namespace, kinds, **options):
    return [found.path for found in walk.find(namespace, kinds, **options)]


def test_each_object_is_found_once_by_its_shortest_public_path():
    net = nn.Sequential(nn.Linear(1, 1), nn.ModuleDict({"head": nn.ReLU()}))
    names = {"box": SimpleNamespace(_net=net, all={"nets": [net, net]}), "layer": net[0]}
    names["box"].me = names["box"]
    found = walk.find(names, nn.Module)
    assert [each.path for each in found] == [
        "layer",
        "box.all['nets'][0]",
        "box.all['nets'][0][1]",
        "box.all['nets'][0][1].head",
    ]
    assert all(eval(each.path, names) is each.value for each in found)


def test_it_sees_into_slots_closures_partials_sets_and_iterators():
    class Slotted:
        __slots__ = ("__own", "unset")

        def __init__(self):
            self.__own = random.Random()

    def stream(source):
        yield source

    hidden = np.random.default_rng()
    loader = DataLoader(range(4), shuffle=True, generator=torch.Generator())
    names = {
        "slotted": Slotted(),
        "draw": lambda: hidden.random(),
        "partial": functools.partial(print, random.Random()),
        "some": {random.Random()},
        "stream": stream(random.Random()),
        "batches": enumerate(loader),
    }
    found = walk.find(names, (random.Random, np.random.Generator, torch.Generator))
    assert sorted(each.trail[3] for each in found) == sorted(names)
    assert loader.sampler in [each.value for each in walk.find(names, Sampler)]


def test_it_runs_none_of_the_objects_code():
    ran = []

    class Touchy(dict):
        def __getattribute__(self, name):
            ran.append(name)

        def __iter__(self):
            ran.append("iter")

        def __len__(self):
            ran.append("len")

    assert paths({"box": Touchy(net=nn.ReLU())}, nn.Module) == ["box['net']"]
    assert ran == []


def test_data_is_passed_over_but_a_long_list_of_models_is_not():
    names = {
        "rows": [{"x": [number]} for number in range(300_000)],
        "numbers": set(range(300_000)),
        "late": [*range(500), nn.ReLU()],
        "many": [random.Random(0) for _ in range(3000)],
    }
    began = time.process_time()
    assert paths(names, nn.Module) == ["late[500]"]
    assert time.process_time() - began < 0.1
    assert len(paths(names, random.Random)) == 3000


def test_the_history_is_left_out_and_nearby_paths_are_short_and_public():
    names = {name: nn.ReLU() for name in ("_", "_3", "_mine")} | {"Out": {3: nn.ReLU()}}
    names["box"] = SimpleNamespace(net=nn.Sequential(nn.ReLU()), _net=nn.ReLU())
    assert paths(names, nn.Module) == ["_mine", "box.net", "box.net[0]", "box._net"]
    assert paths(names, nn.Module, nearby=True) == ["box.net"]


def test_a_compiled_model_goes_by_its_wrappers_name():
    assert paths({"model": torch.compile(nn.Linear(1, 1))}, nn.Linear, nearby=True) == ["model"]
