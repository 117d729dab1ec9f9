"""Looks up symbols in constant time. xDSL's `SymbolTable.lookup_symbol` scans the module at every call."""

from weakref import WeakKeyDictionary, WeakValueDictionary

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Operation

_tables: WeakKeyDictionary[Operation, WeakValueDictionary[str, Operation]] = WeakKeyDictionary()


def _symbol_name(op: Operation) -> str | None:
    name = op.get_attr_or_prop("sym_name")
    return name.data if isinstance(name, StringAttr) else None


def lookup_symbol(user: Operation, reference: SymbolRefAttr) -> Operation | None:
    """Returns the op that `reference` names in the module around `user`.

    Each module's table is cached. It is rebuilt when its answer is missing or stale, so passes need not update it.
    """
    module = user.parent_op()
    while module is not None and not isinstance(module, ModuleOp):
        module = module.parent_op()
    if module is None or reference.nested_references:
        return None
    name = reference.root_reference.data
    found = _tables[module].get(name) if module in _tables else None
    if found is not None and found.parent_op() is module and _symbol_name(found) == name:
        return found
    table = _tables[module] = WeakValueDictionary(
        (each, op) for op in reversed(module.ops) if (each := _symbol_name(op)) is not None
    )
    return table.get(name)
