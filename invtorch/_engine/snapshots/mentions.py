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
from ..basics.trees import spread
from ..scope import warn_once
from .places import ABSENT, Entry, Place

SCALARS = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size, type})
_LOADS = frozenset({"LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"})
_LOOKUPS = frozenset({"LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"})
_DOTS = frozenset({"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "COPY", "DUP_TOP"})  # The last two begin `a.b += c`.


class Mentions(NamedTuple):
    code: CodeType
    names: frozenset[str]  # the globals and attributes in it
    stored: frozenset[str]  # the attributes that it assigns to
    indices: set[Any]  # the integers and strings among its variables and arguments


def mentioned_parts(value: Any, known_as: Any, mentions: Mentions) -> list[tuple[Place | None, Any, Any]]:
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
    if known_as == "self":  # Its `__call__` is mostly what runs the steps, and no part of one.
        members = members + overridden_members(class_, mentions.code)
    elif (parts or members) and known_as in bare_names_in(mentions.code) and not issubclass(class_, nn.Module):
        members = class_members(class_, mentions.names | {"__call__"})  # A module is added when it is called.
    for name, member in members:
        method: Any = member.fget if isinstance(member, property) else member
        if type(method) is FunctionType or is_decorator(method):
            parts.append((None, name, MethodType(method, value)))
        elif name not in attributes:  # a default, which may be overridden before backward
            parts.append((Entry(attributes, name), name, ABSENT))
    return parts


@functools.lru_cache(maxsize=1024)
def class_members(kind: Any, names: frozenset[str]) -> list[tuple[str, Any]]:
    """The members of a class that have one of `names`.

    It leaves out those of `nn.Module`, since code that mentions `to` or `float` mostly means a tensor's.
    """
    bases = [base for base in reversed(kind.__mro__) if base not in (object, nn.Module, ModuleType)]
    members = {name: member for base in bases for name, member in vars(base).items()}
    return [(name, members[name]) for name in names & members.keys()]


@functools.lru_cache(maxsize=1024)
def overridden_members(kind: Any, code: CodeType) -> list[tuple[str, Any]]:
    """The members of the user's base classes that a method's `code` reaches as `super().name` or `Base.name`."""
    bases = [base for base in kind.__mro__[1:-1] if not is_library(base.__module__)]
    owners = {"super", *(each.__name__ for each in (kind, *bases))}  # `super(Kind, self).name` has `Kind` before `name`
    lookups = [each.argval for each in _instructions(code) if each.opname in _LOOKUPS]
    names = {name for owner, name in pairwise(lookups) if owner in owners}
    members = [(name, vars(base)[name]) for base in bases for name in names & vars(base).keys()]
    return [(name, member) for name, member in members if not _ignores_self(member)]


def _ignores_self(member: Any) -> bool:
    """Whether it is a method that never uses its object. As it names no part of that, it would lead to the whole."""
    if type(member) is not FunctionType or not (code := member.__code__).co_argcount or "super" in code.co_names:
        return False
    # From Python 3.13, one instruction may load two variables.
    operands = [name for each in _instructions(code) for name in spread(each.argval)]
    return code.co_varnames[0] not in operands


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Those of `code`, and then those of the functions inside it."""
    own = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    return own + [each for inner in code.co_consts if type(inner) is CodeType for each in _instructions(inner)]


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
    return frozenset(each.argval for each in _instructions(code) if each.opname == instruction)


@functools.lru_cache(maxsize=1024)
def bare_names_in(code: CodeType) -> frozenset[str]:
    """The names that stand somewhere without a dot after them, as `solver` does in `self.solver(x)`."""
    pairs = pairwise(_instructions(code))
    return frozenset(one.argval for one, after in pairs if one.opname in _LOADS and after.opname not in _DOTS)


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


def is_users_code(value: Any) -> bool:
    """Whether it is a function of the user's. One around PyTorch's may have copied that one's `__module__`."""
    return isinstance(value, FunctionType) and not is_library(value.__globals__.get("__name__"))


def _is_imported(value: Any, namespace: dict[str, Any] | None) -> bool:
    """Whether a global is code from elsewhere, which holds no state of the model's."""
    if type(value) is ModuleType:
        return is_library(value.__name__)
    if type(value) in (FunctionType, MethodType):
        return getattr(value, "__globals__", None) is not namespace
    return isinstance(value, (type, BuiltinFunctionType))
