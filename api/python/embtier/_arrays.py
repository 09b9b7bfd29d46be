"""The conversion of a caller's arrays, tensors and lists into memory that C can use.

Each function checks type and shape, and copies only if it must.
"""

import ctypes
import numbers
import sys
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
ArrayLike: TypeAlias = npt.ArrayLike
Shape: TypeAlias = tuple[int, ...]
Dtype: TypeAlias = np.dtype[Any]

BOOL, UINT8 = np.dtype(np.bool_), np.dtype(np.uint8)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)

_ALL_OR_NONE = "; to pass strings, make every id one, with none missing"
_KEY_HINTS = {
    "f": "; pandas turns integers with missing values into floats, unless it reads them with "
    'dtype_backend="pyarrow"',
    **dict.fromkeys("USOT", _ALL_OR_NONE),
}

_first_byte = ctypes.c_char.from_buffer


def address(array: Array) -> int:
    """Return the address of an array's first byte."""
    try:
        return ctypes.addressof(_first_byte(array.data))  # This is faster than array.ctypes.
    except (TypeError, ValueError):  # from_buffer refuses a read-only, strided or empty array.
        return array.ctypes.data


def is_tensor(value: object) -> bool:
    return hasattr(value, "requires_grad") and hasattr(value, "is_cpu")


def _view_of_tensor(name: str, tensor: Any) -> Array:
    if not tensor.is_cpu:
        raise TypeError(f"{name} is on {tensor.device}; use .cpu(), or a layer of embtier.torch")
    view: Array = (tensor.detach() if tensor.requires_grad else tensor).numpy()
    return view


def as_array(name: str, value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        narrow = value.is_floating_point() and value.element_size() < 4  # NumPy has no bfloat16.
        return _view_of_tensor(name, value.float() if narrow else value)
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise ValueError(f"{name} has masked entries; fill or drop them first")
    return np.asarray(value)


def _dense(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def _integers(name: str, value: Any, array: Array, dtype: Dtype) -> Array:
    """Convert `array`, which NumPy made from `value`, or raise if that would change a value."""
    if array.size and array.dtype.kind not in "iu":
        # NumPy turns a list into floats or objects if no one integer type holds all its items.
        listed = array.dtype == object or isinstance(value, list | tuple)
        items = np.asarray(value, dtype=object) if listed else ()
        if not listed or not all(
            isinstance(item, numbers.Integral) and not isinstance(item, bool)
            for item in np.ravel(items)
        ):
            hint = _KEY_HINTS.get(array.dtype.kind, "") if name == "keys" else ""
            raise TypeError(f"{name} must be integers, not {array.dtype}{hint}")
        array = np.asarray(items)
    if name == "keys" and array.dtype.kind in "uO":  # A uint64 id keeps its bits.
        if array.dtype.kind == "u":
            return array.astype(np.uint64, order="C").view(np.int64)
        signed = [x - 2**64 if 2**63 <= x < 2**64 else x for x in map(int, array.flat)]
        array = np.array(signed, object).reshape(array.shape)
    if array.size and not np.can_cast(array.dtype, dtype):
        limits = np.iinfo(dtype)
        for extreme in int(array.min()), int(array.max()):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(f"{name} holds {extreme}, which does not fit {dtype}")
    return array.astype(dtype, order="C")


def keys(value: ArrayLike) -> Array:
    """Return the keys as a contiguous int64 or int32 array, in the shape given."""
    array = as_array("keys", value)
    if array.dtype == INT64 or array.dtype == INT32:
        return _dense(array)
    return _integers("keys", value, array, INT64)


def offsets(value: ArrayLike) -> Array:
    array = as_array("offsets", value)
    if array.ndim != 1 or not array.size:
        raise ValueError(
            f"offsets has shape {array.shape}; it must be one-dimensional, with an entry for each "
            "bag and then the number of keys"
        )
    return _dense(array) if array.dtype == INT64 else _integers("offsets", value, array, INT64)


def offsets_of(sizes: Array) -> Array:
    """Return the int64 offset at which each part of these sizes starts, and then their total."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(dtype=np.int64, out=offsets[1:])
    return offsets


def _check_shape(name: str, array: Array, shape: Shape) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {shape}")


def _typed(name: str, value: ArrayLike, shape: Shape, dtype: Dtype) -> Array:
    array = as_array(name, value)
    if array.shape == (0,) and 0 in shape:  # An empty list has no row width to check.
        return np.empty(shape, dtype)
    _check_shape(name, array, shape)
    if array.dtype == dtype:
        return array
    if dtype.kind != "f":
        return _integers(name, value, array, dtype)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be real numbers, not {array.dtype}")
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            return array.astype(dtype, order="C")
    except FloatingPointError:
        raise ValueError(f"{name} holds a value too large for {dtype}") from None


def values(name: str, value: ArrayLike, shape: Shape, dtype: Dtype) -> Array:
    """Return an input as a contiguous array of that shape and type."""
    return _dense(_typed(name, value, shape, dtype))


def _row_stride(array: Array) -> int | None:
    """Return the distance between rows, in values.

    It is 0 for a contiguous array, and None if no single stride describes the array to C.
    """
    flags = array.flags
    if not flags.aligned:
        return None
    if flags.c_contiguous:
        return 0
    item, shape, strides = array.itemsize, array.shape, array.strides
    if array.ndim < 2 or (strides[-1] != item and shape[-1] != 1):
        return None
    stride, expected = 0, 0
    for length, step in zip(shape[-2::-1], strides[-2::-1], strict=True):
        if length == 1:
            continue
        if expected and step != expected:
            return None
        if not expected and (step < shape[-1] * item or step % item):
            return None
        stride, expected = stride or step, step * length
    return stride // item or None


def gradients(value: ArrayLike, shape: Shape) -> tuple[Array, int]:
    """Return the gradients as float32 rows, and their row stride."""
    array = _typed("grads", value, shape, FLOAT32)
    stride = _row_stride(array)
    return (array.copy(), 0) if stride is None else (array, stride)


def _check_takes_no_gradient(name: str, tensor: Any) -> None:
    if tensor.requires_grad:
        raise ValueError(f"{name} requires grad, and autograd would not see it change")


def _writable(name: str, value: Any, shape: Shape, dtype: Dtype) -> Array:
    if isinstance(value, np.ndarray):
        array = value
    elif not is_tensor(value):
        raise TypeError(f"{name} must be a NumPy array or a tensor, not {type(value).__name__}")
    else:
        _check_takes_no_gradient(name, value)
        array = _view_of_tensor(name, value)
    if array.dtype != dtype:
        raise TypeError(f"{name} is {array.dtype}, but must be {dtype}")
    _check_shape(name, array, shape)
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only")
    return array


def bfloat16_bits(value: Any) -> Array | None:
    """Return an int16 view of a bfloat16 tensor or ml_dtypes array, or None for anything else."""
    if isinstance(value, np.ndarray):
        is_bfloat16 = value.itemsize == 2 and value.dtype.name == "bfloat16"
        return value.view(np.int16) if is_bfloat16 else None
    if not is_tensor(value) or value.dtype != (torch := sys.modules["torch"]).bfloat16:
        return None
    _check_takes_no_gradient("out", value)
    return _view_of_tensor("out", value.view(torch.int16))


def output_rows(value: Any, shape: Shape, dtype: Dtype) -> tuple[Array, int]:
    """Return a writable view of the caller's `out`, and its row stride."""
    array = _writable("out", value, shape, dtype)
    stride = _row_stride(array)
    if stride is None:
        raise ValueError(
            f"out has strides {array.strides}; it must be aligned, and either contiguous or some "
            "adjacent columns of a contiguous matrix"
        )
    return array, stride


def output(name: str, value: Any, shape: Shape, dtype: Dtype) -> Array:
    """Return a writable, contiguous view of the caller's array or tensor."""
    array = _writable(name, value, shape, dtype)
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise ValueError(f"{name} has strides {array.strides}; it must be contiguous and aligned")
    return array
