"""`%dist show` over real ranks, by its text form."""

import re

import pytest

from nbdist.errors import RankError

MODEL = """
net = nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.Dropout(), nn.Linear(10, 3)).to(device)
model = {}(net)
opt = torch.optim.AdamW(model.parameters())
def step():
    opt.zero_grad()
    model(torch.randn(8, 6).to(device)).square().sum().backward()
    opt.step()
step()
"""


def findings(text):
    return [line for line in text.split("\n\n")[0].splitlines() if line[0] in "✓≠✕"]


def test_alike_ranks_are_merged(four):
    four.run("x = torch.arange(-3.0, 97).reshape(10, 10).to(device)")
    text = four.show("x")
    assert re.match(r"x: float32\[10, 10\] on (cpu|cuda:[\d-]+), 400 B a rank\n", text)
    assert findings(text) == ["✓ The same on ranks 0-3, bit for bit. All finite."]
    assert re.search(r"^0-3 +-3 to 96 +547.3$", text, re.MULTILINE)


def test_it_says_by_how_much_and_where_ranks_differ_across_chunks(four):
    four.run("""x = torch.ones(600, 1000, device=device)
if rank == 1: x[200, 7] = 1.5; x[599, 999] = -2
if rank == 2: x[300, 1:4] = torch.nan; x[500, 0] = -torch.inf""")
    assert findings(four.show("x")) == [
        "✕ rank 2 has 3 NaNs, the first at [300, 1], and 1 infinity at [500, 0]",
        "≠ rank 2 differs from ranks 0,3 in 4 values; first at [300, 1]: nan against 1",
        "≠ rank 1 differs from ranks 0,3 in 2 values, by up to 3; first at [200, 7]: 1.5 against 1",
    ]


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("torch.tensor([1.0, 2.0][:: 1 - 2 * (rank == 3)])", "in 2 values, by up to 1"),
        ("torch.tensor([1 + 2**-23 * (rank == 3)])", "1.0000001 against 1"),
        ("torch.tensor([2**62 + (rank == 3)])", "by 1, only at [0]"),
        ("torch.tensor([-0.0 if rank == 3 else 0.0])", "only in the sign of a zero"),
        ("torch.tensor([rank == 3])", "True against False"),
        ("torch.tensor([1j * (rank == 3)])", "by 1, only at [0]"),
        ("torch.full((2,), 1.0 + (rank == 3), dtype=torch.bfloat16)", "2 against 1"),
        ("torch.ones(2 + (rank == 3))", "float32[3] against float32[2]"),
        ("torch.ones(2, dtype=torch.half if rank == 3 else None)", "float16[2] against float32[2]"),
    ],
)
def test_differences_that_a_norm_or_a_repr_would_hide(four, expression, words):
    (finding,) = findings(four.show(f"{expression}.to(device)"))
    assert finding.startswith("≠ rank 3 differs from ranks 0-2")
    assert words in finding


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("torch.empty(0, 3, device=device)", "float32[0, 3]"),
        ("torch.tensor(2.5, device=device)", "0-3    2.5"),
        ("torch.empty(9, device='meta')", "It has no data"),
        ("torch.eye(3).to_sparse()", "values()"),
        ("torch.ones(1, device=device).expand(500, 500)", "all 1"),
        ("torch.full((40,), 3e38, device=device)", "1.897e+39"),
        ("torch.ones(40).to(torch.float8_e4m3fn)", "float8_e4m3fn[40]"),
        ("nn.LazyLinear(2)", "not initialised"),
        ("nn.ReLU()", "ReLU"),
        ("__import__('numpy').arange(40)[::-1]", "0 to 39"),
        ("[]", "The same on ranks 0-3"),
        ("object()", "The same on ranks 0-3"),
        ("'x' * 999 + str(rank) + 'x' * 999", "differ where their text is cut"),
        ("{'loss': float('nan') if rank == 1 else 1.0}", "✕ ['loss']: rank 1 has nan"),
        ("{'a': 1} | ({'b': 2} if rank == 2 else {})", "['b'] is only on rank 2"),
        ("None if rank else torch.ones(2)", "2 different values"),
        ("None if rank else nn.Linear(2, 2)", "only on"),
    ],
)
def test_odd_values(four, expression, words):
    text = four.show(expression)
    assert words in text


def test_an_error_on_some_ranks_leaves_the_values_of_the_rest(four):
    text = four.show("6 // (rank - 1)")
    assert findings(text)[0].startswith("✕ rank 1 raised ZeroDivisionError")
    assert re.findall(r"^(\d) +(-?\d)$", text, re.MULTILINE) == [
        ("0", "-6"),
        ("2", "6"),
        ("3", "3"),
    ]
    with pytest.raises(RankError, match=r"`nope` failed on ranks 0-3"):
        four.show("nope")


def test_an_expression_that_leaves_a_rank_waiting_is_diagnosed(four):
    with pytest.raises(Exception, match="barrier") as raised:
        four.show("rank or dist.barrier()")
    assert raised.type.__name__ == "MismatchError"
    assert "all 4" in four.show("nbdist.all_reduce(torch.ones(20, device=device))")


@pytest.mark.parametrize(
    ("mesh", "placements", "shape", "holds"),
    [
        ((4,), "Shard(0)", (5, 3), ["[0:2, :]", "[2:4, :]", "[4:5, :]", "an empty shard"]),
        (
            (2, 2),
            "Shard(0), Shard(1)",
            (3, 5),
            ["[0:2, 0:3]", "[0:2, 3:5]", "[2:3, 0:3]", "[2:3, 3:5]"],
        ),
        ((2, 2), "Shard(0), Shard(0)", (5,), ["[0:2]", "[2:3]", "[3:4]", "[4:5]"]),
        ((2, 2), "Replicate(), Shard(1)", (2, 3), ["[:, 0:2]", "[:, 2:3]"] * 2),
    ],
)
def test_a_dtensors_shards_are_those_that_the_ranks_hold(four, mesh, placements, shape, holds):
    four.run(f"""whole = torch.randn({shape}).to(device)
w = distribute_tensor(whole, init_device_mesh(device.type, {mesh}), [{placements}])
held = {holds}[rank]
local = w.to_local()
assert local.numel() == 0 if "empty" in held else local.equal(eval("whole" + held))
norm = whole.norm().item()""")
    text = four.show("w")
    rows = re.findall(r"^([\d,-]+)  +(\[.*?\]|an empty shard)", text, re.MULTILINE)
    assert [held for _, held in rows] == list(dict.fromkeys(holds))
    assert [ranks for ranks, _ in rows] == (list("0123") if rows[2:] else ["0,2", "1,3"])
    assert f"norm {four.pull('norm', rank=0):.4g}." in text
    assert "≠" not in text


def test_a_shards_flaw_has_its_index_in_the_whole_and_partial_terms_may_differ(four):
    four.run("""mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
w = distribute_tensor(torch.ones(4, 6, device=device), mesh, [Replicate(), Shard(1)])
if rank == 3: w.to_local()[2, 1] = torch.nan
term = torch.full((2,), rank % 2 + 1.0, device=device)
p = DTensor.from_local(term, mesh, [Replicate(), Partial()])""")
    assert findings(four.show("w")) == [
        "✕ rank 3 has 1 NaN at [2, 4]",
        "≠ rank 3 differs from rank 1, only at [2, 4]: nan against 1",
    ]
    text = four.show("p")
    assert "Replicate, Partial(sum) on a mesh of dp 2" in text
    assert "the sum of the ranks' terms" in text
    assert "≠" not in text and "As a whole" not in text
    assert "[3, 3]" in four.show("p.full_tensor()")


def test_a_models_faults_come_first_and_by_name(four):
    four.run(MODEL.format("DDP"))
    assert findings(four.show("model"))[0].startswith("✓ Everything is finite, and all")
    four.run("""if rank == 1: net[3].weight.data[2, 4] += 0.5
if rank == 2: net[0].bias.grad[7] = torch.inf
if rank == 3: opt.param_groups[0]["lr"] = 0.5; opt.state[net[0].bias]["exp_avg"][1] = 9""")
    text = four.show("model")
    flawed, differing, *_ = findings(text)
    assert flawed == "✕ [0].bias.grad: rank 2 has 1 infinity at [7]"
    assert differing.startswith(
        "≠ [3].weight: rank 1 differs from ranks 0,2-3 by 0.5, only at [2, 4]"
    )
    assert re.search(r"parameters +6 +492 B +5 replicated, 1 not alike", text)
    assert re.search(r"buffers +3 +88 B +replicated", text)
    text = four.show("opt")
    assert "≠ param_groups[0]['lr']: rank 3 differs from ranks 0-2: 0.5 against 0.001" in text
    assert re.search(r"≠ net\[0\].bias exp_avg: rank 3 differs .* only at \[1\]", text)


def test_a_sharded_models_bytes_are_each_ranks_own(four):
    four.run(MODEL.format("fully_shard"))
    assert re.search(r"parameters +6 +36 B to 152 B +sharded", four.show("model"))


@pytest.mark.parametrize("wrapper", ["DDP", "fully_shard"])
def test_inspection_changes_nothing(four, wrapper):
    def train(inspect):
        four.run(f"import random; random.seed(0); torch.manual_seed(0)\n{MODEL.format(wrapper)}")
        four.run("loss = model(torch.ones(8, 6, device=device).cumsum(0)).sum()")
        inspect()
        four.run("""kinds = [type(each).__name__ for each in model.parameters()]
loss.backward(); opt.step(); step()
local = [getattr(each, "_local_tensor", each).tolist() for each in model.parameters()]
result = kinds, local, random.random(), torch.rand(2, device=device).tolist(), "bound" in dir()""")
        return four.pull("result")

    def inspect():
        calls = [status.calls for status in four.cluster.status()]
        for each in (
            "model",
            "opt",
            "loss",
            "(bound := torch.rand(3, device=device), random.random())",
        ):
            four.show(each)
        four.memory()
        assert [status.calls for status in four.cluster.status()] == calls

    assert train(inspect) == train(lambda: None)


def test_nothing_shown_is_kept_alive(four):
    four.run("x = torch.ones(9, device=device) * rank")
    four.run("import weakref; alive = weakref.ref(x.untyped_storage())")
    four.show("x")
    four.run("del x; assert alive() is None")


def test_a_tensor_that_changes_between_the_rounds_gets_no_false_detail(four):
    four.run("x = torch.full((3,), float(rank == 3), device=device)")
    four.run("import nbdist.rank.inspect.scanning as s; fetch = s.Scanner.fetch")
    four.run("s.Scanner.fetch = lambda self, tensor, wanted: fetch(self, tensor.zero_(), wanted)")
    text = four.show("x")
    four.run("s.Scanner.fetch = fetch")
    assert findings(text) == ["≠ rank 3 differs from ranks 0-2"]


def test_an_expression_is_pulled_whole(four):
    four.run(MODEL.format("fully_shard") + "whole = net[0].weight.grad.full_tensor()")
    assert four.pull("g=net[0].weight.grad").equal(four.pull("whole", rank=0))


@pytest.mark.parametrize("wrapper", ["DDP", "fully_shard"])
def test_batch_norms_statistics_differ_by_design_and_nothing_else_does(four, wrapper):
    four.run(MODEL.format(wrapper) + "torch.manual_seed(rank); step()")
    for expression in ("model", "net", "model.state_dict().items()", "model.buffers()"):
        text = four.show(expression)
        assert "and 1 more differ by design: BatchNorm's statistics" in text
        assert findings(text)[0].startswith("✓ Everything is finite, and all else")
    four.run("if rank == 1: net[1].running_var[2] = torch.nan; net[2].eval()")
    assert findings(four.show("model")) == [
        "✕ [1].running_var: rank 1 has 1 NaN at [2]",
        "≠ [2].training: rank 1 differs from ranks 0,2-3: False against True",
    ]


def test_a_ranks_own_number_device_and_groups_differ_by_design(four):
    four.run("""mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
class Trainer: pass
own = Trainer()
own.device, own.group, own.mesh = device, mesh.get_group("tp"), mesh["tp"]
own.sampler = torch.utils.data.DistributedSampler(range(8))
own.generator = torch.Generator(device).manual_seed(0)""")
    text = four.show("own")
    assert "differ by design: each rank has its own" in text
    assert findings(text)[0].startswith("✓")
    four.run("if rank == 2: own.sampler.rank = 0; own.generator.manual_seed(1)")
    sampler, *generator = findings(four.show("own"))
    assert sampler.startswith("≠ sampler.rank") and generator[0].startswith("≠ generator")


def test_a_parameter_has_one_name_under_every_wrapper(four):
    four.run("""def build():
    net = nn.Sequential(nn.Sequential(nn.Linear(2, 4))).to(device)
    return net, net[0][0]
compiled = lambda net: torch.compile(net, backend="eager")""")
    for wrapping in (
        "compiled(DDP(net))",
        "fully_shard(net)",
        "DDP(nn.Sequential(compiled(net[0])))",
    ):
        four.run(f"""net, layer = build(); model = {wrapping}; del net
opt = torch.optim.SGD(model.parameters())
if rank == 1: getattr(layer.bias, "_local_tensor", layer.bias).data[0] = torch.nan""")
        assert findings(four.show("model"))[0].startswith("✕ [0][0].bias: rank 1")
        four.run("del layer")
        assert findings(four.show("opt"))[0].startswith("✕ model[0][0].bias: rank 1")


def test_a_generator_of_parameters_is_read_and_not_used_up(four):
    four.run(MODEL.format("DDP") + "held = model.parameters()")
    four.run("if rank == 3: net[0].bias.grad[1] = torch.inf")
    assert findings(four.show("held"))[0] == "✕ [1].grad: rank 3 has 1 infinity at [1]"
    assert findings(four.show("(p.grad for p in held)"))[0].startswith("✕ [1]: rank 3")
    four.run("assert len(list(held)) == 6")
