"""Objects of every kind come out of an image as they went in, and go on alike."""

import textwrap

import pytest
import torch

from nbdist.rank.resume import images, streams

IMPORTS = """
import argparse, collections, csv, dataclasses, enum, functools, gzip, itertools, logging
import multiprocessing, pathlib, queue, random, threading, weakref
import numpy as np, pandas as pd, torch
"""
# Each makes `x`. Its expression, which may use `x` up, must give the same for the copy.
KINDS = {
    "count": ("x = itertools.count(3, 0.5); next(x)", "next(x)"),
    "repeat": ("x = itertools.repeat('a', 3), itertools.repeat(1); next(x[0])", "[*zip(*x)]"),
    "cycle": ("x = itertools.cycle('abc'); next(x)", "[next(x) for _ in range(7)]"),
    "cycled": (
        "x = itertools.cycle('abc'); [next(x) for _ in 'abcd']",
        "[next(x) for _ in 'abcd']",
    ),
    "chain": ("x = itertools.chain('ab', 'cd'); next(x)", "[*x]"),
    "islice": ("x = itertools.islice(itertools.count(), 2, 20, 3); next(x)", "[*x]"),
    "product": ("x = itertools.product('ab', 'cde'); [next(x) for _ in 'abcd']", "[*x]"),
    "fresh product": ("x = itertools.product('ab', repeat=2)", "[*x]"),
    "items": ("x = iter({1: 2, 3: 4}.items()); next(x)", "[*x]"),
    "generator": ("x = (n * n for n in range(5) if n % 2 == 0); next(x)", "[*x]"),
    "lines": (
        "pathlib.Path('f').write_text('é1\\r\\n' * 9000); x = open('f'); "
        "[next(x) for _ in range(2100)]",
        "[*x]",
    ),
    "table": (
        "pathlib.Path('f').write_text('a;b\\n1;2\\n'); "
        "x = csv.reader(open('f'), delimiter=';'); next(x)",
        "[*x]",
    ),
    "gzip": (
        "pathlib.Path('f').write_bytes(gzip.compress(b'a\\nb\\n')); x = gzip.open('f'); next(x)",
        "[*x]",
    ),
    "memmap": (
        "np.arange(9, dtype='u2').tofile('f'); x = np.memmap('f', 'u2', 'r')[2:]",
        "x.tolist()",
    ),
    "views": (
        "t = torch.zeros(40, 40); a = np.zeros((40, 40), order='F'); "
        "x = t, t[1], t.numpy(), a, a[::-1, 3]",
        "x[1].add_(1).tolist(), x[3].__iadd__(2).sum(), x[0].sum().item(), x[2].sum(), "
        "x[4].tolist()",
    ),
    "odd tensors": (
        "x = torch.eye(2).to_sparse(), torch.tensor([1j]).conj(), torch.empty(2, device='meta')",
        "repr(x)",
    ),
    "gradients": (
        "w = torch.nn.Parameter(torch.ones(2)); w.tag = 1; w.sum().backward(); "
        "x = w, w.register_hook(lambda g: 2 * g)",
        "x[0].sum().backward(), x[1].remove(), x[0].sum().backward(), x[0].grad.tolist(), x[0].tag",
    ),
    "ids": ("w = torch.ones(1); x = w, {id(w): 'mine'}", "x[1][id(x[0])]"),
    "generators": (
        "x = torch.Generator().manual_seed(1), random.Random(2), np.random.default_rng(3)",
        "torch.rand(1, generator=x[0]).item(), x[1].random(), x[2].random()",
    ),
    "closures": (
        """
        def make(n=0):
            def add():
                nonlocal n
                n += 1
            return add, functools.cache(lambda _: n)
        x = make(); x[0]()""",
        "x[0](), x[1](0)",
    ),
    "classes": (
        """
        Colour = enum.Enum("Colour", "RED", module="__main__")
        @dataclasses.dataclass(slots=True)
        class Point:
            colour: Colour
        x = Point(Colour.RED), collections.defaultdict(lambda: 7)""",
        "repr(x[0]), x[1][0], x[0] == type(x[0])(x[0].colour)",
    ),
    "namespace": ("a = argparse.Namespace(n=1); x = a, vars(a)", "x[1].update(n=2), x[0].n"),
    "weak": (
        "m = torch.nn.Tanh(); "
        "x = m, weakref.ref(m), weakref.proxy(m), weakref.WeakKeyDictionary({m: 1})",
        "x[1]() is x[0], x[2].training, x[3][x[0]]",
    ),
    "threads": (
        "x = queue.Queue(), threading.Event(), multiprocessing.Value('i', 3); x[0].put(1); "
        "x[1].set()",
        "x[0].get(timeout=1), x[1].is_set(), x[2].value",
    ),
    "frame": ("x = pd.DataFrame({'a': range(999), 'b': 'text'})", "x.to_dict()"),
    "library's own": ("x = random.random, torch.ops.aten.mm.default, logging.getLogger('a')", "x"),
}  # fmt: skip


@pytest.mark.newest
@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_goes_on_as_its_original_does(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, look = KINDS[kind]
    names = {"__name__": "__main__"}
    exec(IMPORTS + textwrap.dedent(code), names)
    draft = images.Photographer(names, {}).take(None, ["x"], None, (), False)
    copies = {}
    reader = streams.Reader(draft.header["stream"], copies, torch.device("cpu"))
    reader.blob = lambda number, on_gpu: draft.blobs[number].clone()
    reader.read(draft.header["count"])
    reader.finish()
    assert copies["x"] is not names["x"]
    assert eval(look, names | copies) == eval(look, names)
