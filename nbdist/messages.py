from typing import NamedTuple
class Signature(NamedTuple):
    name: str
    dtype: str = ""
    shapes: tuple[tuple[int, ...], ...] = ()
    op: str = ""
    root: int | None = None
    on_gpu: bool = False
    detail: str = ""
