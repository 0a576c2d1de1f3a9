"""One call of an operator, as a trace or a dry run describes it."""

from collections.abc import Sequence
from typing import Any

import msgspec


class OpCall(msgspec.Struct, frozen=True):
    """An operator and its arguments, with one entry per argument in the operator's schema.

    A tensor has its dims and a list of tensors a list of those. Anything else has `[]`.
    """

    name: str
    shapes: Sequence[Any] = ()
    dtypes: Sequence[str] = ()  # fp32, bf16, fp16, fp8, int64, bool...; "" if not a tensor
    strides: Sequence[Any] = ()  # laid out like `shapes`; empty when not recorded
    values: Sequence[Any] = ()  # numbers, booleans and lists of them; None when not recorded
    # A dry run knows these. A profiler trace does not.
    output_shapes: Sequence[Sequence[int]] = ()
    output_dtypes: Sequence[str] = ()
