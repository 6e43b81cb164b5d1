"""The attributes in which ``nn.Module`` keeps its members and hooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
#: All that a module's ``state_dict`` is made from.
STATE_TABLES = (*MEMBER_TABLES, "_non_persistent_buffers_set")
GLOBAL_HOOK_TABLES = tuple(getattr(nn.modules.module, f"_global{table}") for table in HOOK_TABLES)
#: The method behind ``module(...)``, which runs the hooks and ``forward``.
CALL = "_call_impl"
#: An attribute that, when set, ``module(...)`` calls instead. Unlike a hook, copies do not inherit it.
CALL_OVERRIDE = "_compiled_call_impl"
#: The method behind ``to``, ``cuda``, ``half`` and the like.
CONVERT = "_apply"


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    tables = (*GLOBAL_HOOK_TABLES, *(vars(module)[table] for table in HOOK_TABLES))
    return [hook for table in tables for hook in table.values()]


def remove_state_dict_hooks(module: nn.Module, unwanted: Sequence[Callable[..., Any]]) -> None:
    for key in [key for key, hook in module._state_dict_hooks.items() if hook in unwanted]:
        del module._state_dict_hooks[key]


def restorer(module: nn.Module) -> Callable[[], None]:
    """A function that gives the module the attributes, parameters, buffers and children that it has now."""
    tables = [vars(module), module._parameters, module._buffers, module._modules]
    saved = [dict(table) for table in tables]

    def restore() -> None:
        for table, contents in zip(tables, saved, strict=True):
            table.clear()
            table.update(contents)

    return restore
