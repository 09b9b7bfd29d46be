"""Every private PyTorch name that the package calls. Look here first when a new release breaks it.

`Layer` also overrides Module._save_to_state_dict, Module._load_from_state_dict and Module._apply,
as the layers of torch.nn do.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel.distributed import DistributedDataParallel, _find_tensors
from torch.utils import _pytree

if torch.__version__ < "2.5.dev0":
    raise ImportError(
        f"embtier.torch needs PyTorch 2.5 or later, but this is {torch.__version__}; "
        "run pip install --upgrade torch"
    )

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """Apply torch.compiler.disable, which is public but has no type annotations."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return, no-untyped-call]


# Does what torch.jit.is_tracing does outside TorchScript, in less than half the time.
is_tracing: Callable[[], bool] = torch._C._is_tracing

_is_in_torch_func = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_transformed() -> bool:
    """Return whether make_fx or torch.func is running. They see operators, but not raw memory."""
    return _is_in_torch_func() or (
        _count_dispatch_modes() > 0
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


# ---- Autograd ----

# Returns a number that is unique to the running backward pass, or -1 outside one.
current_backward_pass: Callable[[], int] = torch._C._current_graph_task_id

# Returns False in autograd.grad() and backward(inputs=...), which compute only some gradients.
backward_reaches_all_leaves: Callable[[], bool] = torch.autograd._is_checkpoint_valid


def after_backward(callback: Callable[[], None]) -> None:
    """Run the callback at the end of the running backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def gradient_accumulator(leaf: Tensor) -> Any:
    """Return the autograd node that adds to leaf.grad."""
    autograd = torch._C.DispatchKey.AutogradFunctionality  # A custom op runs with this excluded.
    with torch.enable_grad(), torch._C._SetExcludeDispatchKeyGuard(autograd, False):
        return leaf.clone().grad_fn.next_functions[0][0]  # type: ignore[union-attr]


# Returns whether the running backward pass will reach an autograd node. It raises RuntimeError for
# the accumulator of a leaf that is among the inputs of autograd.grad().
will_execute: Callable[[Any], bool] = torch._C._will_engine_execute_node


# ---- Sharing memory ----

lazy_clone: Callable[[Tensor], Tensor] = torch._lazy_clone

# Returns where a tensor's storage starts. Unlike data_ptr(), it leaves a lazy clone uncopied.
storage_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


def storage_holders(tensor: Tensor) -> int:
    """Return the number of tensors that have this one's storage, itself included."""
    storage = tensor.untyped_storage()  # This object counts as a user too.
    users: int = torch._C._storage_Use_Count(storage._cdata)
    return users - 1


def has_other_holder(tensor: Any) -> bool:
    """Return whether C++ code, such as another autograd node, holds this very tensor."""
    return bool(tensor._use_count() > 1)


def has_alias(tensor: Any) -> bool:
    """Return whether the tensor's storage can be reached by any way but through the tensor."""
    if tensor._base is None:
        return storage_holders(tensor) > 1
    return storage_holders(tensor) > 2 or tensor._base._use_count() > 2


def compiler_replays_graphs(tensor: Tensor) -> bool:
    """Return whether torch.compile runs CUDA graphs on the tensor's device.

    It then frees their outputs at the next forward pass, whoever holds them.
    """
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return bool(trees and tensor.is_cuda and trees.get_manager(tensor.device.index, False))


def version_of(tensor: Tensor) -> int:
    """Return a number that rises with each change in place."""
    return tensor._version


# ---- Tensor subclasses ----

# As a class's __torch_function__, this sends every operation on to its __torch_dispatch__.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl

# The operators that __torch_dispatch__ gets from GradScaler, and from calls on lists of tensors.
UNSCALE_OP = "_amp_foreach_non_finite_check_and_unscale_"
FOREACH_PREFIX = "_foreach_"

# Applies a function to each value of a given type, within nested lists, tuples and dicts.
map_instances: Callable[..., Any] = _pytree.tree_map_only


# The namespaces of torch.distributed's operators.
COLLECTIVES = ("c10d", "_c10d_functional")


def process_group(boxed: Any) -> Any:
    """Return the process group that __torch_dispatch__ gets in a box."""
    return torch.distributed.ProcessGroup.unbox(boxed)


# Returns a tensor of the given subclass, with the storage of a plain tensor.
as_subclass: Callable[[Any, Tensor], Any] = Tensor._make_subclass


def tensor_without_data(subclass: Any, like: Tensor) -> Any:
    return Tensor._make_wrapper_subclass(subclass, like.shape, dtype=like.dtype, device=like.device)


# ---- Modules ----


def parameter(module: nn.Module, name: str) -> Tensor:
    """Return getattr(module, name), without the cost of Module.__getattr__."""
    return module._parameters[name]  # type: ignore[return-value]


def has_parameter(module: nn.Module, name: str) -> bool:
    return name in module._parameters


def set_parameter(module: nn.Module, name: str, value: Any) -> None:
    """Replace a parameter, without going through Module.__setattr__."""
    module._parameters[name] = value


def module_has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def tensor_has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_forward_pre_hook(module: nn.Module, hook: object) -> bool:
    return hook in module._forward_pre_hooks.values()


# ---- torch.distributed ----


def key_value_store(group: Any) -> Any:
    """Return the store through which the ranks of a process group found each other."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


# ---- DistributedDataParallel ----

# Returns the tensors in a module's output, as DistributedDataParallel finds them.
find_tensors: Callable[[object], Iterable[Any]] = _find_tensors


def is_in_join(ddp: DistributedDataParallel) -> bool:
    """Return whether DDP's join() context, for ranks with uneven inputs, has been enabled."""
    return bool(ddp._join_config.enable)


# ---- FSDP2 ----


def is_fully_sharded(module: nn.Module) -> bool:
    """Return whether fully_shard() was called on this module, or on one around it."""
    return hasattr(module, "_is_fsdp_managed_module")
