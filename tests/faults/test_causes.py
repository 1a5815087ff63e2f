"""A mismatch's advice rests on evidence, and its sizes are those that the user gave."""

import pytest

from nbdist import MismatchError
from tests.faults.conftest import NCCL
from tests.faults.healthy import fails

LOADER = "loader = torch.utils.data.DataLoader(range({rows}), 2)\n"
EXPERTS = """
from torch.distributed.nn.functional import all_to_all_single

class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, received, sent):
        ctx.sizes, out = (sent, received), x.new_empty(sum(received), 4)
        dist.all_to_all_single(out, x, received, sent)
        return out
    @staticmethod
    def backward(ctx, grad):
        out = grad.new_empty(sum(ctx.sizes[0]), 4)
        dist.all_to_all_single(out, grad.contiguous(), *ctx.sizes)
        return out, None, None

own = Exchange.apply
def torchs(x, received, sent):
    return all_to_all_single(x.new_empty(sum(received), 4), x, received, sent)

def step(exchange, skips):  # Every token goes to rank 0's expert.
    hidden = model(batch(0, rank))
    tokens = exchange(hidden, [0, 0] if rank else [3, 3], [3, 0])
    loss = hidden.sum()
    if len(tokens) or not skips:
        loss = loss + expert(tokens).sum()
    loss.backward()

expert = nn.Linear(4, 4).to(device)
"""


@pytest.fixture(scope="module", params=["native", NCCL])
def transport(request):
    return request.param


@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_loaders_of_different_lengths_are_named(cluster, build, wrapper):
    build(wrapper)
    code = LOADER.format(rows="4 + rank") + "for step, _ in enumerate(loader): train(step)"
    message = fails(MismatchError, cluster, code, [0])
    assert "`model` began 2 training passes on rank 0 and 3 on rank 1." in message
    assert "`loader` has 2 batches on rank 0 and 3 on rank 1." in message
    assert "DistributedSampler" in message
    assert ("with model.join():" in message) == (wrapper == "ddp")


@pytest.mark.parametrize("rows", ["20", "20 + rank"])
@pytest.mark.parametrize(
    ("action", "advice"),
    [
        ("dist.all_reduce(x)", "such as a counter"),
        ("break", "Have every rank's loop take as many turns"),
    ],
)
def test_a_counter_that_differs_is_not_blamed_on_the_data(cluster, build, rows, action, advice):
    build()
    code = f"""{LOADER.format(rows=rows)}tokens = 0
for step, _ in enumerate(loader):
    train(step)
    if (tokens := tokens + 3 - rank) >= 9:
        {action}"""
    message = fails(MismatchError, cluster, code)
    assert "began 3 training passes on rank 0 and 4 on rank 1." in message
    assert advice in message and "DistributedSampler" not in message and "uneven" not in message


def test_a_users_sampler_is_not_asked_its_length(cluster, build):
    build()
    code = """class Drawing(torch.utils.data.Sampler):
    asked = 0
    def __len__(self):
        Drawing.asked += 1
        return 2
loader = torch.utils.data.DataLoader(range(9), sampler=Drawing())
for step in range(1 + rank): train(step)"""
    assert "DistributedSampler" not in fails(MismatchError, cluster, code, [0])
    cluster.run("assert not Drawing.asked")


@pytest.mark.parametrize("exchange", ["own", "torchs"])
@pytest.mark.parametrize("wrapper", ["", "DDP"])
def test_an_expert_that_is_skipped_for_want_of_tokens(cluster, build, wrapper, exchange):
    build(f"{EXPERTS}model = {wrapper}(nn.Linear(4, 4).to(device))")
    message = fails(MismatchError, cluster, f"step({exchange}, skips=True)")
    assert "skip an expert that got no tokens? Run it on the empty tensor" in message
    assert "DistributedSampler" not in message and "uneven" not in message
    cluster.run(f"model.zero_grad(); step({exchange}, skips=False)")


def test_a_models_call_with_no_evidence_gets_no_advice(cluster, build):
    build("")
    code = """from torch.distributed.nn.functional import all_reduce
loss = all_reduce(model(batch(0, rank))).sum()
if rank == 0: loss.backward()"""
    lines = fails(MismatchError, cluster, code, [1]).splitlines()
    assert "Every rank of a group must make the same calls." in lines


@pytest.mark.parametrize(
    ("arguments", "sides", "cause"),
    [
        (
            "rows(4, 8), rows(4, 8), [1, 3], [1, 3]",
            ["sends [1, 3] rows of 8 and expects [1, 3] rows of 8"],
            "rank 0 sends 3 rows of 8 to rank 1, which expects 1 row of 8.",
        ),
        (  # Rank 0 also differs with itself.
            "rows(4, 2, 3), rows(4, 2, 3), None, [[1, 3], [2, 2]][rank]",
            ["sends [1, 3] rows of 6 and expects [2, 2] rows of 6", "sends [2, 2] rows of 6"],
            "rank 0 sends 3 rows of 6 to rank 1, which expects 2 rows of 6.",
        ),
        (
            "rows(4, 8 - rank), rows(4, 8 - rank)",
            ["sends [2, 2] rows of 8", "sends [2, 2] rows of 7"],
            "rank 0 sends 2 rows of 8 to rank 1, which expects 2 rows of 7.",
        ),
    ],
)
def test_splits_that_differ_are_shown_for_both_sides_in_rows(cluster, arguments, sides, cause):
    code = f"""rows = lambda *shape: torch.ones(shape, device=device)
time.sleep(0.3 * rank)
dist.all_to_all_single({arguments})"""
    lines = fails(MismatchError, cluster, code, [0, 1]).splitlines()
    assert "different split sizes" in lines[0] and lines[1 + len(sides)].startswith(cause)
    assert all(side in line for side, line in zip(sides, lines[1:], strict=False))


def test_a_rank_whose_splits_differ_only_with_themselves(cluster):
    code = "dist.all_to_all_single(x.clone(), x[: 3 + rank], None, [1 + rank, 2])"
    message = fails(MismatchError, cluster, code, [0])
    assert "rank 0 sends 1 row to itself, but expects 2 rows." in message


def test_splits_are_told_by_the_ranks_of_the_world(healing):
    code = """group = dist.new_group([1, 3])
if rank % 2: dist.all_to_all(list(x.clone().split([1, 3])), list(x.split([1, 3])), group)"""
    message = fails(MismatchError, healing(4), code, [1, 3])
    assert "rank 1 sends 3 elements to rank 3, which expects 1 element." in message


def test_rows_of_different_lengths_may_still_match(cluster):
    cluster.run("""out = x.new_zeros(4).view(4 // (1 + rank), -1)
dist.all_to_all_single(out, x)
assert out.sum() == 4""")
