"""Runs a step so that any split of it computes the same, and watches the operators that it calls.

No two layouts draw the same random numbers for the same element. So dropout keeps everything, and
other draws give a constant.
"""

import functools
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nbdist.checking.errors import NotAlone

_DRAW = 0.618  # Not a half, which is many a threshold.
_TF32 = 2.0**-10
_NOISE_LENGTH = 10_007
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
# Where the sums that round are made, with the place of the operand that a jitter moves.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
_PRODUCTS |= dict.fromkeys(["convolution", "convolution_backward", "_trilinear"], 0)
_PRODUCTS |= dict.fromkeys(["_cudnn_rnn", "mkldnn_rnn_layer"], 0)
# These may add up a long run of 16-bit numbers in 16 bits, and so lose the later ones.
_NARROW_SUMS = {f"native_{kind}_norm_backward" for kind in ("layer", "group", "batch")}
_NARROW_SUMS |= {"embedding_dense_backward", "index_add", "scatter_add", "index_put"}
_NARROW_SUMS |= {"_index_put_impl"}


class Jitter(NamedTuple):
    """Moves one operand of every product by up to `size` of itself, as another rounding would.

    With it, long sums are made in float32, which shows what the reference loses in 16 bits.
    """

    size: float
    seed: int
    nudges: Mapping[str, float]  # For each weight's gradient, as a share of its usual element.

    def nudged(self, name: str, gradient: Tensor) -> Tensor:
        """Move all of a gradient one way, but for its zeros."""
        if gradient.is_sparse or not self.nudges.get(name):
            return gradient
        is_set = gradient != 0
        usual = torch.linalg.vector_norm(gradient) / is_set.sum().clamp(min=1).sqrt()
        return gradient + is_set * (usual * self.nudges[name]).to(gradient.dtype)

    def moved(self, tensor: Tensor) -> Tensor:
        noise = _noise(self.seed, tensor.device, tensor.dtype)
        noise = noise.repeat(-(-tensor.numel() // len(noise)))[: tensor.numel()]
        return torch.addcmul(tensor, tensor, noise.view(tensor.shape), value=self.size)


class Rehearsal(TorchDispatchMode):
    """A dispatch mode, which autograd's threads inherit. `alone` refuses every collective."""

    supports_higher_order_operators = True

    def __init__(
        self, before_write: Callable[[Any], None], alone: bool, jitter: Jitter | None = None
    ) -> None:
        super().__init__()
        self.operators = self.collectives = 0
        self.epsilon = 0.0  # That of its coarsest arithmetic.
        self.draws = False  # It has called a random operator that has no constant.
        self._before_write, self._alone, self._jitter = before_write, alone, jitter

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled meanwhile, and skipping would import the compiler.

    def note_type(self, dtype: torch.dtype) -> None:
        self.epsilon = max(self.epsilon, epsilon_of(dtype))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators += 1
        kwargs = kwargs or {}
        if (traits := _traits(func)) is None:
            return func(*args, **kwargs)
        if traits.is_collective:
            if self._alone:
                raise NotAlone(traits.name.strip("_"))
            self.collectives += 1
            for sent in tree_leaves(args[0]):  # Gradients may be compressed on the way.
                if isinstance(sent, Tensor):
                    self.note_type(sent.dtype)
        for place, name in traits.written:
            self._before_write(args[place] if place < len(args) else kwargs.get(name))
        if traits.operand is not None:
            args = self._before_product(traits, args)
        if self._jitter and traits.name.removesuffix("_") in _NARROW_SUMS and "out" not in kwargs:
            return _in_float32(func, args, kwargs, in_place=bool(traits.written))
        if not traits.is_random:
            return func(*args, **kwargs)
        return self._without_noise(func, traits.name, args, kwargs)

    def _before_product(self, traits: "_Traits", args: Any) -> Any:
        place = traits.operand or 0
        if not (operand := args[place]).is_floating_point():
            return args
        self.note_type(operand.dtype)
        if operand.is_cuda and operand.dtype is torch.float32 and _uses_tf32(traits.name):
            self.epsilon = max(self.epsilon, _TF32)
        if (
            self._jitter
            and type(operand) is Tensor
            and not (operand.is_sparse or operand.is_nested)
        ):
            return (*args[:place], self._jitter.moved(operand), *args[place + 1 :])
        return args

    def _without_noise(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        schema = func._schema.arguments
        given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        values = {each.name: each.default_value for each in schema} | given
        if "generator" in given:
            given["generator"] = None  # The user's own stays where it is.
        if name == "native_dropout":
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if name == "native_dropout_backward":
            return args[0].clone()
        if rate := next((each for each in ("dropout_p", "dropout") if each in values), None):
            return func(**given | {rate: 0.0})
        if (constant := _constant(name, values)) is None:
            self.draws = True
            return func(**given)
        result = args[0] if name.endswith("_") else func(**given)
        return result.copy_(constant) if isinstance(constant, Tensor) else result.fill_(constant)


def epsilon_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


def seed(number: int, device: torch.device) -> None:
    """Seed every global generator that a step on this device can draw from."""
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(number)


def next_draws() -> tuple[float, float]:
    """Draw from Python's and NumPy's generators, which tells how far they have been advanced."""
    return random.random(), np.random.random()


class _Traits(NamedTuple):
    name: str
    is_collective: bool
    is_random: bool
    written: list[tuple[int, str]]
    operand: int | None


@functools.cache
def _traits(func: Any) -> _Traits | None:
    """Say what matters about an operator, or give None if nothing does."""
    if (schema := getattr(func, "_schema", None)) is None:
        return None
    namespace, _, name = schema.name.partition("::")
    if name == "_cudnn_init_dropout_state":  # It refuses a rate of 0, and only makes a generator.
        return None
    arguments = schema.arguments
    is_collective = namespace in _COLLECTIVES and "wait" not in name and "wrap" not in name
    written = [
        (place, each.name)
        for place, each in enumerate(arguments)
        if (each.alias_info and each.alias_info.is_write) or (namespace, place) == ("c10d", 0)
    ]
    is_random = namespace == "aten" and (
        torch.Tag.nondeterministic_seeded in func.tags
        or name == "native_dropout_backward"
        or any(each.name in ("dropout_p", "dropout") for each in arguments)
    )
    operand = _PRODUCTS.get(name, 0 if name.startswith("_scaled_dot_product") else None)
    if is_collective or is_random or written or operand is not None or name in _NARROW_SUMS:
        return _Traits(name, is_collective, is_random, written, operand)
    return None


def _in_float32(func: Any, args: Any, kwargs: dict[str, Any], in_place: bool) -> Any:
    """Call an operator on 16-bit numbers as if it added them in 32."""
    if (dtype := args[0].dtype) not in (torch.bfloat16, torch.float16):
        return func(*args, **kwargs)
    wide = tree_map_only(Tensor, lambda each: each.float() if each.dtype is dtype else each, args)
    result = func(*wide, **kwargs)
    return (
        args[0].copy_(result) if in_place else tree_map_only(Tensor, lambda t: t.to(dtype), result)
    )


def _constant(name: str, values: dict[str, Any]) -> Tensor | float | None:
    """Give what a random operator is to draw."""
    match name.removesuffix("_").removesuffix("_like"):
        case "rand" | "randn" | "exponential":
            return _DRAW
        case "uniform":
            return values["from"] + _DRAW * (values["to"] - values["from"])
        case "normal":
            return values["mean"] + _DRAW * values["std"]
        case "bernoulli":  # Its mean, which dropout then divides by.
            return values["self"] if values.get("p") is None else values["p"]
        case "randint":
            return (values.get("low", 0) + values["high"]) // 2
        case "random":
            return (values.get("from", 0) + (values.get("to") or 2)) // 2
        case "randperm":
            return torch.arange(values["n"])
    return None


def _uses_tf32(name: str) -> bool:
    cudnn: Any = torch.backends.cudnn
    backend = cudnn.conv if name.startswith("convolution") else torch.backends.cuda.matmul
    return (cudnn.rnn if name == "_cudnn_rnn" else backend).fp32_precision == "tf32"


@functools.lru_cache(maxsize=8)
def _noise(seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    drawn = np.random.RandomState(seed).uniform(-1, 1, _NOISE_LENGTH)
    return torch.from_numpy(drawn).to(device, dtype)
