"""✓ means that all of a value was read and is alike. Two values here stand for two ranks'."""

import collections
import copy
import dataclasses
import datetime
import enum
import functools
import io
import itertools
import random
import threading
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
import transformers
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from nbdist.client.views.show import value
from nbdist.diagnostics.comparison import Comparison
from nbdist.rank.inspect.summarising import summarise
from nbdist.rank.state import leaves

pytestmark = pytest.mark.filterwarnings("ignore")


def findings(*values):
    found = Comparison("x", {rank: summarise(own, {})[0] for rank, own in enumerate(values)})
    page = value.document(found)
    assert page.html()
    return page.text().split("\n\n")[0].partition("\n")[2]


class Quiet:
    def __init__(self, held):
        self._held = held

    def __repr__(self):
        return f"<Quiet {id(self)}>"


class Slotted:
    __slots__ = ("__held", "unset")

    def __init__(self, held):
        self.__held = held


class Reduced:
    def __init__(self, held):
        self.get = lambda: held

    def __reduce__(self):
        return Reduced, (self.get(),)


class Careless:
    """Its `__getstate__` leaves its lock out of the object itself."""

    def __init__(self, held):
        self.held, self.lock, self.cache = held, threading.Lock(), random.SystemRandom().random()

    def __getstate__(self):
        del self.lock, self.cache
        return self.__dict__


class Labelled(dict):
    pass


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Record:
    held: object = dataclasses.field(repr=False)


Pair = collections.namedtuple("Pair", "first second")
Mode = enum.Enum("Mode", "SLOW FAST")


def changed(thing, **attributes):
    for name, own in attributes.items():
        setattr(thing, name, own)
    return thing


def after(thing, action):
    action(thing)
    return thing


def linear(bias=0.0):
    layer = nn.Linear(2, 2)
    layer.weight.data.fill_(1)
    layer.bias.data.fill_(bias)
    return layer


def cycle(held):
    return after(SimpleNamespace(held=held), lambda own: setattr(own, "me", [own]))


def adam(rate=0.1):
    return torch.optim.Adam(linear().parameters(), rate)


def quantised(bias):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(linear(bias)), {nn.Linear})


def llama(**settings):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=2, **sizes, **settings)
    return transformers.LlamaForCausalLM(config)


HOLDERS = {
    "own repr": Quiet,
    "slots": Slotted,
    "reduce": Reduced,
    "getstate": Careless,
    "hidden field": Record,
    "named tuple": lambda x: Pair(1, x),
    "cycle": cycle,
    "deep": lambda x: functools.reduce(lambda inner, _: [inner], range(20), x),
    "shared": lambda x: functools.reduce(lambda inner, _: [inner, inner], range(40), {"x": x}),
    "items": lambda x: collections.OrderedDict(a=x).items(),
    "values": lambda x: {"a": x}.values(),
    "proxy": lambda x: MappingProxyType({"a": x}),
    "user dict": lambda x: collections.UserDict(a=x),
    "dict's attribute": lambda x: changed(Labelled(a=1), label=x),
    "key": lambda x: {Quiet(x): 1},
    "set": lambda x: {Quiet(x), Quiet("a"), Quiet("b")},
    "iterator": lambda x: iter([x]),
    "zip": lambda x: zip("ab", [1, x], strict=True),
    "partial": lambda x: functools.partial(print, end=x),
    "closure": lambda x: lambda: x,
    "method": lambda x: Quiet(x).__repr__,
    "exception": ValueError,
    "object array": lambda x: after(np.empty(1, object), lambda own: own.fill(Quiet(x))),
    "module's attribute": lambda x: changed(nn.ReLU(), _extra=x),
    "optimiser's attribute": lambda x: changed(adam(), extra=x),
    "tensor's attribute": lambda x: changed(torch.ones(2), extra=x),
    "long list": lambda x: [*({"n": n} for n in range(1500)), {"n": x}],
}


@pytest.mark.parametrize("kind", [float, lambda x: torch.tensor([1.0, x])], ids=["float", "tensor"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_whatever_holds_a_value_it_is_read(holder, kind):
    def verdict(*numbers):
        return findings(*(HOLDERS[holder](kind(number)) for number in numbers))

    assert verdict(1, 1).startswith("✓")
    assert verdict(1, 2).startswith("≠") and "✓" not in verdict(1, 2)
    assert verdict(np.nan, np.nan).startswith("✕") and "≠" not in verdict(np.nan, np.nan)


VARIANTS = {
    "parameters": lambda n: linear(n).parameters(),
    "named parameters": lambda n: enumerate(linear(n).named_parameters()),
    "state's items": lambda n: linear(n).state_dict().items(),
    "expression": lambda n: eval("(p + 1 for _, p in enumerate(m.parameters()))", {"m": linear(n)}),
    "scaler": lambda n: torch.amp.GradScaler("cpu", init_scale=2.0 + n),
    "used scaler": lambda n: after(
        torch.amp.GradScaler("cpu"), lambda s: (s.scale(torch.ones(1)), s.update(2.0 + n))
    ),
    "quantised layer": quantised,
    "quantised scale": lambda n: torch.quantize_per_tensor(torch.zeros(2), 1.0 + n, 0, torch.qint8),
    "metric": lambda n: after(torchmetrics.MeanMetric(), lambda m: m.update(n)),
    "metric's list": lambda n: after(torchmetrics.CatMetric(), lambda m: m.update(n)),
    "torch's generator": lambda n: after(torch.Generator(), lambda g: torch.rand(n, generator=g)),
    "numpy's generator": lambda n: after(np.random.default_rng(0), lambda g: g.random(n)),
    "numpy's old generator": np.random.RandomState,
    "python's generator": random.Random,
    "sparse shape": lambda n: torch.sparse_coo_tensor([[0]], [1.0], (3 + n,)),
    "sparse layout": lambda n: torch.eye(2).to_sparse_csc() if n else torch.eye(2).to_sparse_csr(),
    "nested": lambda n: torch.nested.nested_tensor([torch.ones(1), torch.ones(2 + n)]),
    "storage": lambda n: torch.full((2,), n).untyped_storage(),
    "subclass": lambda n: torch.ones(2).as_subclass(Tagged if n else torch.Tensor),
    "unsaved buffer": lambda n: after(
        linear(), lambda m: m.register_buffer("b", torch.tensor(n), persistent=False)
    ),
    "mode": lambda n: nn.Sequential(linear(), nn.Dropout().train(not n)),
    "frozen": lambda n: linear().requires_grad_(not n),
    "setting": lambda n: nn.Dropout(n / 2),
    "layer's class": lambda n: nn.Sequential(linear(), nn.GELU() if n else nn.Tanh()),
    "layers' order": lambda n: nn.Sequential(
        collections.OrderedDict([("a", nn.ReLU()), ("b", nn.Tanh())][:: 1 - 2 * n])
    ),
    "hook": lambda n: after(linear(), lambda m: m.register_forward_hook(print if n else max)),
    "tied": lambda n: after(
        nn.Sequential(linear(), linear()), lambda m: n and changed(m[1], weight=m[0].weight)
    ),
    "parametrised": lambda n: nn.utils.parametrizations.weight_norm(linear(n)),
    "recurrent": lambda n: nn.LSTM(2, 2).train(not n),
    "transformer": lambda n: llama(rms_norm_eps=1e-6 * (1 + n)),
    "exported": lambda n: torch.export.export(nn.LeakyReLU(n / 2), (torch.ones(2),)).module(),
    "optimiser's own key": lambda n: after(adam(), lambda o: o.state.update(count=n)),
    "scheduler": lambda n: changed(lr_scheduler.StepLR(adam(), 5), last_epoch=n),
    "schedule": lambda n: lr_scheduler.LambdaLR(adam(), lambda step: 1 / (1 + n * step)),
    "loader": lambda n: DataLoader(
        TensorDataset(torch.ones(4)), shuffle=True, generator=torch.Generator().manual_seed(n)
    ),
    "iterator's place": lambda n: after(iter([1, 1]), lambda i: list(itertools.islice(i, n))),
    "function's code": lambda n: (lambda: 1) if n else (lambda: 2),
    "container's class": lambda n: (list, tuple)[n]([torch.ones(1)]),
    "long key": lambda n: {"x" * 200 + str(n) + "x" * 200: 1},
    "million": lambda n: [0] * 500_000 + [n] + [0] * 500_000,
    "mask": lambda n: np.ma.masked_array([1, 2], [0, n]),
    "strings": lambda n: np.array(["a"] * 2000 + [str(n)] + ["a"] * 2000),
    "big-endian": lambda n: np.array([n], ">f4"),
    "dates": lambda n: np.array([n], "datetime64[ns]"),
    "frame": lambda n: pd.DataFrame({"a": [1.0, 1 + n * 1e-12], "b": ["x", None]}),
    "frame's index": lambda n: pd.DataFrame({"a": [1]}, pd.MultiIndex.from_tuples([("k", n)])),
    "series": lambda n: pd.Series(["a", str(n)], dtype="category"),
    "time": lambda n: datetime.datetime(2020, 1, 1, microsecond=n),
    "enum": lambda n: Mode(1 + n),
    "text in memory": lambda n: io.StringIO(str(n)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_kind_of_state_counts(variant):
    def made(number):
        torch.manual_seed(0)
        return VARIANTS[variant](number)

    with torch.random.fork_rng([]):
        alike, unalike = findings(made(1), made(1)), findings(made(0), made(1))
    assert alike.startswith("✓"), alike
    assert unalike.startswith("≠") and "✓" not in unalike, unalike


def equal_pairs():
    yield {0, 8, 16}, {16, 8, 0}  # They collide, so their order is that of arrival.
    yield [{"k": frozenset([0, 8])}] * 2000, [{"k": frozenset([8, 0])}] * 2000
    yield {"a": 1, "b": torch.ones(1)}, {"b": torch.ones(1), "a": 1}
    yield {"a": 1, "b": 2}.keys(), {"b": 2, "a": 1}.keys()
    yield object(), object()
    row = [x := torch.ones(2), x]
    yield [row, row], [[x.clone(), x.clone()], copy.deepcopy(row)]
    yield {"a": row, "b": row}, {"b": row, "a": row}
    yield torch.eye(3).T, torch.eye(3)
    twice = torch.sparse_coo_tensor([[0, 0]], [1.0, 1.0], (2,))
    yield twice, twice.coalesce()
    yield pd.DataFrame({"a": [1.0]}).assign(b=2.0), pd.DataFrame([[1.0, 2.0]], columns=["a", "b"])
    yield nn.Sequential(torch.compile(linear())), torch.compile(nn.Sequential(linear()))


def test_equal_things_never_show_as_different():
    for one, other in equal_pairs():
        assert findings(one, other).startswith("✓"), (one, findings(one, other))


def stream(log):
    log.append("ran")
    yield 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (threading.Lock, "could not be read: TypeError: cannot pickle '_thread.lock'"),
        (lambda: io.TextIOWrapper(io.BytesIO()), "could not be read"),
        (threading.Thread, "is a thread"),
        (lambda: stream([]), "is an iterator, and reading it would use it up"),
        (lambda: after(linear().parameters(), next), "is an iterator"),
        (lambda: iter(DataLoader(range(4))), "could not be read"),
        (lambda: torch.empty(2, device="meta"), "has no data"),
        (lambda: 10**5000, "could not be read"),
    ],
)
def test_what_cannot_be_read_is_named_and_gets_no_tick(make, words):
    assert findings(make(), make()).startswith(f"It {words}")
    verdict = findings(*({"n": 1, "odd": Quiet(make())} for _ in range(2)))
    assert verdict.startswith(f"['odd']._held {words}") and "\n" not in verdict


def test_a_value_too_large_or_too_deep_gets_no_tick(monkeypatch):
    deep = functools.reduce(lambda inner, _: [inner], range(5000), [])
    assert "lies too deep" in findings(deep, deep)
    monkeypatch.setattr(leaves, "MAX_PARTS", 50)
    table = {number: torch.ones(1) for number in range(60)}
    verdict = findings(table, dict(reversed(table.items())))
    assert verdict.startswith("Only its first") and "\n" not in verdict
    endless = eval("(n for n in range(10**12))")
    assert findings(endless, endless).startswith("Only its first 50 parts")


def test_reading_leaves_objects_as_they_were():
    log, numbers, careless, layer = [], iter([1, 2]), Careless(1), linear()
    parameters, own = layer.parameters(), stream(log)
    layer.register_state_dict_pre_hook(lambda *_: log.append("hook"))
    wrapping = eval("(n for n in numbers)", {"numbers": numbers})
    findings([numbers, wrapping, eval("(n for n in own)", {"own": own}), parameters, own, careless])
    findings(layer.weight), findings(layer)
    assert log == [] and list(numbers) == [1, 2] and len(list(parameters)) == 2
    assert vars(careless).keys() == {"held", "lock", "cache"}
    layer.weight.untyped_storage().resize_(0)  # As FSDP2 does.
