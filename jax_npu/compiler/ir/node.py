"""What every op of the device graph has. `ops.py` declares the ops themselves."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np

from jax_npu.compiler.ir.types import F32, Shape


class Trait(enum.IntFlag):
    """What passes may assume of an op, beyond the family that it is a subclass of."""

    NONE = 0
    COMMUTATIVE = enum.auto()
    KEEPS_NAN = enum.auto()  # On the device, a NaN in an operand still shows in the result. Most ops lose it.
    MAKES_NAN = enum.auto()  # Finite operands can give a NaN, or an infinity that the next op may make NaN of.
    NEVER_NEGATIVE = enum.auto()
    ON_HOST = enum.auto()  # The host can compute it too, to prepare an input of a region.
    TEMPORARY = enum.auto()  # A pass must replace it before the model is written.


@dataclass_transform(eq_default=False, field_specifiers=(field,))
class _Declared:
    """Makes each subclass a dataclass. Its fields of type `Node` are its operands, and the others its attributes."""

    name: ClassVar[str]  # Such as "reduce_sum", for the printer and the report.
    operand_fields: ClassVar[tuple[str, ...]]
    attribute_fields: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        declared: Any = dataclass(eq=False, repr=False)(cls)
        own = [each for each in fields(declared) if each.init and each.name != "origin"]
        cls.name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()
        cls.operand_fields = tuple(each.name for each in own if re.search(r"\bNode\b", str(each.type)))
        cls.attribute_fields = tuple(each.name for each in own if each.name not in cls.operand_fields)


class Node(_Declared):
    """An op and its one result. Floats are f32, and operands broadcast against each other at equal rank."""

    traits: ClassVar[Trait] = Trait.NONE
    fold: ClassVar[Callable[..., Any] | None] = None  # Computes the op in NumPy, for constant operands.

    # The op of the user's program that this node helps to compute. Passes read only its `dtype` and `is_dot`.
    origin: Any = field(default=None, kw_only=True)
    inputs: tuple[Node, ...] = field(init=False)
    shape: Shape = field(init=False)
    dtype: np.dtype = field(init=False)
    users: int = field(init=False, default=0)  # How often the node is read. `rewrite` counts this for its rules.

    def __post_init__(self) -> None:
        self.inputs = self.operands()
        self.shape, self.dtype = self.infer_shape(), self.infer_dtype()

    def operands(self) -> tuple[Node, ...]:
        return tuple(x for name in self.operand_fields if (x := getattr(self, name)) is not None)

    def set_operands(self, inputs: tuple[Node, ...]) -> None:
        self.__dict__.update(zip(self.operand_fields, inputs, strict=False))

    def infer_shape(self) -> Shape:
        return self.inputs[0].shape

    def infer_dtype(self) -> np.dtype:
        return self.inputs[0].dtype if self.inputs else F32

    def least_sign(self, *operands: int) -> int:
        """1 if each element is surely positive, 0 if none is negative, else -1. It is given that of each operand."""
        return 0 if self.has(Trait.NEVER_NEGATIVE) else -1

    def on(self, *inputs: Node) -> Self:
        """A copy of the op on other operands. To change attributes, use `dataclasses.replace`."""
        # Every pass copies every node, so this skips the constructor, and the shape rule where it can.
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__)
        copy.set_operands(inputs)
        copy.inputs, copy.users = inputs, 0
        for old, new in zip(self.inputs, inputs, strict=True):
            if old.shape != new.shape or old.dtype is not new.dtype:
                copy.shape, copy.dtype = copy.infer_shape(), copy.infer_dtype()
                break
        return copy

    @classmethod
    def has(cls, trait: Trait) -> bool:
        return bool(int(cls.traits) & int(trait))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def scalar(self) -> float | None:
        """The value of a constant with one element, else None."""
        return None

    def __repr__(self) -> str:
        return f"<{self.name} {list(self.shape)}>"
