"""Imports programs from torch and JAX. Neither framework is loaded until its importer is called."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from opfuse.support.errors import OpfuseError
from opfuse.text.module import Module

_TRACEBACK_LIMIT = "jax_traceback_in_locations_limit"


def _import_framework(name: str, hint: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise OpfuseError(f"from_{name} needs {name}: {hint}") from None


def from_torch(
    model: Callable[..., Any],
    example_args: Sequence[Any] = (),
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> tuple[Module, dict[str, Any]]:
    """Returns the model as a module, and its weights by argument name.

    The module has the examples' sizes, but for those that `dynamic_shapes` frees, as it does for torch.export.
    """
    _import_framework("torch", 'pip install ".[torch]"')
    from opfuse.frontends.torch.export import export

    return export(model, example_args, example_kwargs or {}, dynamic_shapes)


def from_jax(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Returns the function's StableHLO in generic form. Every array among the inputs is an argument, even if unused."""
    jax = _import_framework("jax", "pip install jax")
    limit = getattr(jax.config, _TRACEBACK_LIMIT)
    try:
        jax.config.update(_TRACEBACK_LIMIT, 1)  # by default each location has ten frames, which is most of the text
        lowered = jax.jit(function, keep_unused=True).lower(*args, **kwargs)
    except Exception as error:  # tracing runs the user's code, which may raise anything
        reason = str(error).strip().partition("\n")[0]
        raise OpfuseError(f"JAX cannot trace the function: {type(error).__name__}: {reason}") from error
    finally:
        jax.config.update(_TRACEBACK_LIMIT, limit)
    operation = lowered.compiler_ir().operation
    return str(operation.get_asm(print_generic_op_form=True, enable_debug_info=True, use_local_scope=True))
