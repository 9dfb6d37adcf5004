"""Reads a function's code, to tell which variables and which parts of them it can reach (rule 6)."""

from __future__ import annotations

import dis
import functools
import weakref
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import private
from ..scope import warn_once
from .places import ABSENT, Entry, Place

SCALARS = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size, type})
_LOADS = frozenset({"LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"})
_DOTS = frozenset({"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "COPY", "DUP_TOP"})  # The last two begin `a.b += c`.


class Mentions(NamedTuple):
    names: frozenset[str]  # the globals and attributes in a function's code
    stored: frozenset[str]  # the attributes that it assigns to
    bare: frozenset[str]  # those of its variables and attributes that it may call
    indices: set[Any]  # the integers and strings among its variables and arguments


def mentioned_parts(value: Any, mentions: Mentions, may_be_called: bool) -> list[tuple[Place | None, Any, Any]]:
    """The place, name and value of each part of `value` that the code mentions. It runs none of the user's code."""
    if type(value) in weakref.ProxyTypes:
        value = referent(value)
    if type(value) in SCALARS or isinstance(value, (Tensor, type, FunctionType, MethodType, torch.jit.ScriptModule)):
        return []
    if type(value) is functools.partial and not vars(value):  # Code that names `args` or `func` means another's.
        return []
    if has_inverse(value):  # the two directions of a layer may use any of it
        return []
    if isinstance(value, (list, tuple, nn.Sequential, nn.ModuleList)):
        positions = [each for each in mentions.indices if type(each) is int and -len(value) <= each < len(value)]
        return [(None, "an item", value[each]) for each in positions]
    if isinstance(value, dict):
        return [(Entry(value, key), key, value[key]) for key in mentions.indices & value.keys()]
    attributes = getattr(value, "__dict__", None)
    if type(attributes) is not dict:
        return []
    parts: list[tuple[Place | None, Any, Any]] = []
    class_: Any = type(value)
    for namespace in (attributes, *(private.registries_in(attributes)[:3] if issubclass(class_, nn.Module) else ())):
        for name in namespace.keys() & (mentions.names | mentions.indices):
            if not (type(value) is ModuleType and _is_imported(namespace[name], None)):
                parts.append((Entry(namespace, name), name, namespace[name]))
    members = class_members(class_, mentions.names)
    if may_be_called and (parts or members) and not issubclass(class_, nn.Module):  # A module is added when called.
        members = class_members(class_, mentions.names | {"__call__"})
    for name, member in members:
        method: Any = member.fget if isinstance(member, property) else member
        if type(method) is FunctionType or is_decorator(method):
            parts.append((None, name, MethodType(method, value)))
        elif name not in attributes:  # a default, which may be overridden before backward
            parts.append((Entry(attributes, name), name, ABSENT))
    return parts


@functools.lru_cache(maxsize=1024)
def class_members(kind: Any, names: frozenset[str]) -> list[tuple[str, Any]]:
    """The members of a class that have one of `names`. Overridden ones count if `super` or a base class is named.

    It leaves out those of `nn.Module`, since code that mentions `to` or `float` mostly means a tensor's.
    """
    bases = [base for base in reversed(kind.__mro__) if base not in (object, nn.Module, ModuleType)]
    if "super" in names or any(base.__name__ in names for base in bases if base is not kind):
        return [(name, vars(base)[name]) for base in bases for name in names & vars(base).keys()]
    members = {name: member for base in bases for name, member in vars(base).items()}
    return [(name, members[name]) for name in names & members.keys()]


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*[names_in(each) for each in code.co_consts if type(each) is CodeType])


def names_in_member(member: Any) -> frozenset[str]:
    """The names in the code of a method or a property, inside its decorators. Other members of a class have none."""
    if isinstance(member, property):
        return names_in_member(member.fget)
    if isinstance(member, (FunctionType, staticmethod, classmethod)) and hasattr(member, "__wrapped__"):
        return names_in_member(member.__wrapped__)
    return names_in(member.__code__) if type(member) is FunctionType else frozenset()


@functools.lru_cache(maxsize=2048)
def operands_in(code: CodeType, instruction: str) -> frozenset[str]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname == instruction]
    return frozenset(own).union(*[operands_in(each, instruction) for each in code.co_consts if type(each) is CodeType])


@functools.lru_cache(maxsize=1024)
def bare_names_in(code: CodeType) -> frozenset[str]:
    """The names that stand somewhere without a dot after them, as `solver` does in `self.solver(x)`.

    They leave out `self`, whose `__call__` is mostly what runs the steps, and no part of one.
    """
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    own = [one.argval for one, after in pairwise(steps) if one.opname in _LOADS and after.opname not in _DOTS]
    return frozenset(own).union(*[bare_names_in(each) for each in code.co_consts if type(each) is CodeType]) - {"self"}


def warn_if_closure(compiled: Any) -> None:
    """Warns of a compiled function that was defined inside another, since its variables are out of reach."""
    name = getattr(compiled, "__qualname__", "")
    is_local = name.rpartition(".")[0].endswith("<locals>")
    if is_local and not (hasattr(compiled, "__wrapped__") or is_library(compiled.__module__)):
        warn_once(
            f"{name} is compiled, as by Cython or Nuitka, so a replay cannot restore the variables that it takes from "
            "the function around it. If it changes any, or they change before backward, gradients and buffers can be "
            "wrong with no report. Make it a method of the object that holds them, or a top-level function that gets "
            "them by keyword."
        )


def state_globals(function: FunctionType) -> list[str]:
    """The globals that `function` names, apart from imported code."""
    namespace = function.__globals__
    names = operands_in(function.__code__, "LOAD_GLOBAL")
    return [name for name in names if name in namespace and not _is_imported(namespace[name], namespace)]


@functools.lru_cache(maxsize=1024)
def needs_only_self(method: Any) -> bool:
    """Whether a method reaches no state except through `self`, as most do. Classes seldom change, so it is cached."""
    if type(method) is not FunctionType or hasattr(method, "__wrapped__"):
        return False
    if is_library(method.__module__):
        return True
    defaults = *(method.__defaults__ or ()), *(method.__kwdefaults__ or {}).values()
    is_closure = method.__code__.co_freevars not in ((), ("__class__",))
    return SCALARS.issuperset(map(type, defaults)) and not is_closure and not state_globals(method)


def adds_nothing(value: Any, module: nn.Module | None) -> bool:
    """Whether a search from `value` would find nothing more than one from `module`."""
    if type(value) is MethodType:
        return value.__self__ is module and needs_only_self(value.__func__)
    if type(value) is FunctionType:
        return is_library(value.__module__) and not hasattr(value, "__wrapped__")
    return type(value) in SCALARS or value is module


def referent(proxy: Any) -> Any:
    """What a `weakref.proxy` stands for, or None if that is gone."""
    try:
        return getattr(proxy.__sizeof__, "__self__", None)  # Any method is bound to the object itself.
    except ReferenceError:
        return None


def is_decorator(value: Any) -> bool:
    """Whether `value` is a function around another, or passes for one, as a proxy of `wrapt` does."""
    return isinstance(value, FunctionType) and hasattr(value, "__wrapped__")


def has_inverse(value: Any) -> bool:
    return isinstance(value, nn.Module) and hasattr(type(value), "inverse")


def is_library(module_name: str | None) -> bool:
    """Whether the code is PyTorch's or ours, which depends on nothing but its arguments and its `self`."""
    return f"{module_name}.".startswith(("torch.", "invtorch."))


def _is_imported(value: Any, namespace: dict[str, Any] | None) -> bool:
    """Whether a global is code from elsewhere, which holds no state of the model's."""
    if type(value) is ModuleType:
        return is_library(value.__name__)
    if type(value) in (FunctionType, MethodType):
        return getattr(value, "__globals__", None) is not namespace
    return isinstance(value, (type, BuiltinFunctionType))
