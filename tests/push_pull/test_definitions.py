"""Each side is a process of its own, since classes are tracked per process."""

import subprocess
import sys
import textwrap

import pytest

PEER = """
def serve():
    import pickle, sys, traceback
    from nbdist.serialization.payload import pack, unpack

    scope = vars(sys.modules["__main__"])

    def save(obj, path):
        packed = pack(obj)
        with open(path, "wb") as file:
            pickle.dump((packed.payload, [bytes(frame) for frame in packed.frames]), file)

    def load(path, live=True):
        with open(path, "rb") as file:
            return unpack(*pickle.load(file), namespace=scope if live else None)

    scope.update(save=save, load=load)
    for line in sys.stdin:
        try:
            exec(eval(line), scope)
            print(repr(""), flush=True)
        except Exception:
            print(repr(traceback.format_exc()), flush=True)

serve()
"""


@pytest.fixture
def peers(tmp_path):
    def connect(process):
        def run(code):
            print(repr(textwrap.dedent(code)), file=process.stdin, flush=True)
            failure = eval(process.stdout.readline())
            assert not failure, failure

        return run

    command = [sys.executable, "-c", PEER]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": tmp_path}
    with subprocess.Popen(command, **options) as one, subprocess.Popen(command, **options) as two:
        yield connect(one), connect(two)


def test_functions_see_the_receivers_names_and_bring_the_rest(peers):
    notebook, rank = peers
    notebook("""
        import math
        scale, offset = 2, 100
        def f(): return math.floor(scale * rank + offset)
        save(f, "f")
    """)
    rank("""
        rank, offset, before = 3, 0, __builtins__
        f = load("f")
        assert f() == 6 and __builtins__ is before
        scale = 5
        assert f() == 15
    """)


def test_without_a_namespace_functions_keep_what_they_brought(peers):
    notebook, rank = peers
    notebook("scale, extra = 2, 1; save(lambda: scale + extra, 'f')")
    rank("scale = 7; assert load('f', live=False)() == 3 and 'extra' not in globals()")


def test_a_failure_adds_no_names_and_spoils_no_class(peers):
    notebook, rank = peers
    notebook("""
        limit = 3
        class Picky:
            def __init__(self): self.n = 1
            def __setstate__(self, state): self.n = limit * ready
        save({"p": Picky()}, "p")
    """)
    rank("""
        try:
            load("p")
        except Exception as error:
            message = str(error)
        assert "obj['p']: NameError" in message and "limit" not in globals()
        ready = 2
        assert load("p")["p"].n == 6
    """)


def test_a_class_that_goes_back_and_forth_stays_live_on_both_sides(peers):
    notebook, rank = peers
    notebook("""
        scale = 1
        class Model:
            size = 1
            def get(self): return scale
        save(Model, "m")
    """)
    rank("Model = load('m'); scale = 2; save(Model(), 'm')")
    notebook("""
        model = load("m", live=False)
        scale = 3
        assert type(model) is Model and model.get() == 3
        Model.size = 9
        save(model, "m")
    """)
    rank("""
        model = load("m", live=False)
        scale = 4
        assert type(model) is Model and model.get() == 4
        load("m")
        assert Model.size == 9 and model.get() == 4
    """)


def test_a_class_defined_on_both_sides_is_the_same_class(peers):
    notebook, rank = peers
    code = """
        import dataclasses, enum, typing
        class Mode(enum.Enum):
            FAST = 1
        class Pair(typing.NamedTuple):
            a: int
        class Base:
            sizes = [1, 2]
        @dataclasses.dataclass
        class Config(Base):
            mode: Mode = Mode.FAST
            rate: float | None = None
            tags: list[str] = dataclasses.field(default_factory=list)
            @property
            def name(self): return super().__repr__()
    """
    notebook(code)
    rank(code)
    notebook("save((Config(rate=0.5), Pair(1)), 'c')")
    rank("config, pair = load('c'); assert config == Config(rate=0.5); assert type(pair) is Pair")
    notebook(code.replace("[1, 2]", "[1, 3]"))
    notebook("save(Config(), 'c')")
    rank("assert load('c').sizes == [1, 3] and Config.sizes == [1, 2]")
