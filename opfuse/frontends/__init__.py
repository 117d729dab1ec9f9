"""Programs from torch and JAX. Each framework is imported only when it is asked for."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from opfuse.support.errors import OpfuseError
from opfuse.text.module import Module

_FRAMES = "jax_traceback_in_locations_limit"


def _require(name: str, hint: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise OpfuseError(f"from_{name} needs {name}: {hint}") from None


def from_torch(
    model: Callable[..., Any], example_args: Sequence[Any] = (), example_kwargs: Mapping[str, Any] | None = None
) -> tuple[Module, dict[str, Any]]:
    """The model at the examples' sizes, and its weights by the names of the arguments that take them."""
    _require("torch", 'pip install ".[torch]"')
    from opfuse.frontends.torch.export import export

    return export(model, example_args, example_kwargs or {})


def from_jax(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """The function's StableHLO, in generic form. Its arguments are the arrays among these, used or not."""
    jax = _require("jax", "pip install jax")
    frames = getattr(jax.config, _FRAMES)
    try:
        jax.config.update(_FRAMES, 1)  # ten frames in each location would be most of the text
        lowered = jax.jit(function, keep_unused=True).lower(*args, **kwargs)
    except Exception as error:  # the function's own code runs here
        reason = str(error).strip().partition("\n")[0]
        raise OpfuseError(f"JAX cannot trace the function: {type(error).__name__}: {reason}") from error
    finally:
        jax.config.update(_FRAMES, frames)
    operation = lowered.compiler_ir().operation
    return operation.get_asm(print_generic_op_form=True, enable_debug_info=True, use_local_scope=True)
