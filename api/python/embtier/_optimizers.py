"""The optimizer and initializer classes, and their conversion to and from the C structs.

They are immutable values that check only types. The engine checks ranges in create_table. A new
optimizer is a dataclass here, exported from __init__.py, whose fields are named as in
embtier_optimizer or listed in _C_NAMES.
"""

import ctypes
from dataclasses import KW_ONLY, InitVar, dataclass, fields
from typing import Any, ClassVar

from . import _c, _values

# The header's name for each field that Python names differently, after PyTorch or Keras.
_C_NAMES = {
    "initial_accumulator_value": "initial_accumulator",
    "learning_rate_power": "lr_power",
    "l1_regularization_strength": "l1",
    "l2_regularization_strength": "l2",
    "l2_shrinkage_regularization_strength": "l2_shrinkage",
}


@dataclass(frozen=True)
class _Settings:
    # The value of embtier_optimizer_kind or embtier_initializer_kind.
    _kind: ClassVar[int]

    def __post_init__(self) -> None:
        for field in fields(self):
            value: Any = getattr(self, field.name)
            if field.name != "betas":
                value = (_values.flag if field.type is bool else _values.real)(field.name, value)
            elif isinstance(value, tuple | list) and len(value) == 2:
                value = tuple(_values.real("betas", beta) for beta in value)
            else:
                raise TypeError(f"betas must be a pair of numbers, not {value!r}")
            object.__setattr__(self, field.name, value)


@dataclass(frozen=True)
class Optimizer(_Settings):
    """The base of the optimizers. All are lazy: an apply updates only the rows of its keys."""

    lr: float


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with the formula of torch.optim.SGD."""

    _kind = _c.SGD
    lr: float = 1e-3
    momentum: float = 0
    nesterov: bool = False
    _: KW_ONLY
    weight_decay: float = 0


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """Adagrad, with the formula of torch.optim.Adagrad."""

    _kind = _c.ADAGRAD
    lr: float = 1e-2
    lr_decay: float = 0
    weight_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10


@dataclass(frozen=True)
class RowWiseAdagrad(Optimizer):
    """Adagrad with one accumulator for a whole row, with FBGEMM's formula."""

    _kind = _c.ROWWISE_ADAGRAD
    lr: float = 1e-2
    _: KW_ONLY
    eps: float = 1e-8
    weight_decay: float = 0
    initial_accumulator_value: float = 0


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, with the formula of torch.optim.Adam. Bias correction uses the table's step."""

    _kind = _c.ADAM
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    amsgrad: bool = False
    _: KW_ONLY
    weight_decay: float = 0


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay, with the formula of torch.optim.AdamW."""

    _kind = _c.ADAMW
    _: KW_ONLY
    weight_decay: float = 1e-2


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """RMSprop, with the formula of torch.optim.RMSprop."""

    _kind = _c.RMSPROP
    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0
    momentum: float = 0
    centered: bool = False


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """FTRL, with the formula of keras.optimizers.Ftrl.

    `learning_rate` is Keras's name for `lr`, and overrides it.
    """

    _kind = _c.FTRL
    lr: float = 1e-3
    learning_rate_power: float = -0.5
    initial_accumulator_value: float = 0.1
    l1_regularization_strength: float = 0
    l2_regularization_strength: float = 0
    l2_shrinkage_regularization_strength: float = 0
    beta: float = 0
    _: KW_ONLY
    learning_rate: InitVar[float | None] = None

    def __post_init__(self, learning_rate: float | None) -> None:
        if learning_rate is not None:
            object.__setattr__(self, "lr", learning_rate)
        super().__post_init__()


@dataclass(frozen=True)
class Initializer(_Settings):
    """The base of the initializers. Each is a pure function of (seed, key, column)."""


@dataclass(frozen=True)
class Constant(Initializer):
    """Every weight starts at `value`."""

    _kind = _c.CONSTANT
    value: float = 0


@dataclass(frozen=True)
class Uniform(Initializer):
    """A uniform distribution from `low` to `high`."""

    _kind = _c.UNIFORM
    low: float = -0.05
    high: float = 0.05


@dataclass(frozen=True)
class Normal(Initializer):
    """A normal distribution."""

    _kind = _c.NORMAL
    mean: float = 0
    std: float = 0.01


@dataclass(frozen=True)
class TruncatedNormal(Initializer):
    """A normal distribution, truncated at two standard deviations from the mean."""

    _kind = _c.TRUNCATED_NORMAL
    mean: float = 0
    std: float = 0.01


def _by_kind(base: type[_Settings]) -> dict[int, Any]:
    """Return this module's concrete subclasses of `base`, by the value of their C enum."""
    classes = (each for each in globals().values() if isinstance(each, type))
    return {each._kind: each for each in classes if issubclass(each, base) and each is not base}


OPTIMIZERS, INITIALIZERS = _by_kind(Optimizer), _by_kind(Initializer)


def _write(settings: _Settings, struct: _c.Struct, init: Any) -> ctypes.c_void_p:
    """Fill the struct, and return a pointer that keeps it alive."""
    init(ctypes.byref(struct), ctypes.sizeof(struct), settings._kind)
    for field in fields(settings):
        value = getattr(settings, field.name)
        if field.name == "betas":
            struct.beta1, struct.beta2 = value
        else:
            setattr(struct, _C_NAMES.get(field.name, field.name), value)
    return ctypes.cast(ctypes.pointer(struct), ctypes.c_void_p)


def optimizer_to_c(optimizer: Optimizer) -> ctypes.c_void_p:
    if not isinstance(optimizer, tuple(OPTIMIZERS.values())):
        raise TypeError(
            f"optimizer must be one such as embtier.Adagrad(lr=0.05), not {optimizer!r}"
        )
    return _write(optimizer, _c.Optimizer(), _c.optimizer_init)


def as_json(optimizer: Optimizer) -> dict[str, Any]:
    """Return the optimizer as the programs write it in JSON."""
    values = {_C_NAMES.get(f.name, f.name): getattr(optimizer, f.name) for f in fields(optimizer)}
    if "betas" in values:
        values["beta1"], values["beta2"] = values.pop("betas")
    return {"kind": _c.OPTIMIZERS[optimizer._kind], **values}


def initializer_to_c(initializer: Initializer) -> ctypes.c_void_p:
    if not isinstance(initializer, tuple(INITIALIZERS.values())):
        raise TypeError(
            f"initializer must be one such as embtier.Normal(std=0.01), not {initializer!r}"
        )
    return _write(initializer, _c.Initializer(), _c.initializer_init)


def from_c(struct: _c.Struct) -> Any:
    """Return the Optimizer or Initializer that a C struct describes."""
    kind = (OPTIMIZERS if isinstance(struct, _c.Optimizer) else INITIALIZERS)[struct.kind]
    values = struct.as_dict()
    values["betas"] = values.get("beta1"), values.get("beta2")
    return kind(
        **{field.name: values[_C_NAMES.get(field.name, field.name)] for field in fields(kind)}
    )
