"""Finds the state that a call can depend on, without running it (rule 6).

A module reaches its attributes and submodules. A function reaches what its code names: `self.blocks[i]`
reaches that one block, so a closure over a deep model costs no more than one over the block.
"""

from __future__ import annotations

import contextlib
import dis
import functools
from collections import defaultdict
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from . import private

MISSING: Any = object()
_SCALARS = frozenset({bool, int, float, str, type(None)})
_LONG = 64  # a longer list of tensors is a log or a data set
_DEPTH = 3  # of containers and plain objects; beyond that lie data sets and trainers

Binding = tuple[Any, Any, Any]  # a namespace, a key and its value
Path = tuple[tuple[str, Any], ...]  # steps of ("name", variable), ("attribute", name) or ("constant", value)


class _Closure:
    """A closure's cell, as a namespace of one variable."""

    def __init__(self, cell: CellType) -> None:
        self.cell = cell

    def get(self, key: str, default: Any) -> Any:
        with contextlib.suppress(ValueError):
            return self.cell.cell_contents
        return default

    def __setitem__(self, key: str, value: Any) -> None:
        self.cell.cell_contents = value


@functools.lru_cache(maxsize=1024)
def _paths(code: CodeType) -> frozenset[Path]:
    """Each variable that `code` loads, with the attributes and subscripts that follow it."""
    paths: list[Path] = []
    stack: list[Path] = []  # the loads since the last other instruction
    for op in dis.get_instructions(code):
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD") and stack:
            stack[-1] += (("attribute", op.argval),)
        elif (op.opname == "BINARY_SUBSCR" or op.argrepr == "[]") and len(stack) > 1 and len(stack[-1]) == 1:
            paths.append(stack.pop())
            stack[-1] += paths[-1]
        elif op.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append((("constant", op.argval),))
            paths += _paths(op.argval) if isinstance(op.argval, CodeType) else ()
        elif op.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in op.opname:
            stack += [(("name", name),) for name in (op.argval if type(op.argval) is tuple else [op.argval])]
        elif op.opname != "EXTENDED_ARG":
            paths += stack
            stack = []
    if "super" in code.co_names and code.co_argcount:
        paths.append((("name", code.co_varnames[0]),))
    return frozenset(path for path in paths if path[0][0] == "name")


def _is_library(module: str | None) -> bool:
    """Code of PyTorch's and ours depends on nothing but its arguments and its `self`."""
    return f"{module}.".startswith(("torch.", "invtorch."))


class Reach:
    """What `roots` can reach. `arguments` are the keywords that the functions among them will be given."""

    def __init__(self, roots: Iterable[Any], arguments: dict[str, Any]) -> None:
        # The bindings, in columns: a tuple for each would slow the garbage collector down.
        self.spaces: list[Any] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self.buffers: dict[int, bool] = {}  # index of a binding: is the module in training mode?
        self.hooks: list[Binding] = []  # copies of modules' forward hooks
        self.sizes: list[tuple[dict[Any, Any], int]] = []  # namespaces, and how many names each had
        self.lists: dict[int, tuple[list[Any], int]] = {}  # likewise, by id
        self.tensors: list[tuple[Any, Tensor, int | None]] = []  # name, tensor and index of a binding
        self.generators: list[torch.Generator] = []
        self._arguments = arguments
        self._seen: dict[Any, Any] = {}  # holds the objects, so that no id comes twice
        for root in roots:
            self._visit(root, _DEPTH)

    @property
    def bindings(self) -> list[Binding]:
        return list(zip(self.spaces, self.keys, self.values, strict=True))

    def _note(self, namespace: Any, key: Any, value: Any) -> None:
        self.spaces.append(namespace)
        self.keys.append(key)
        self.values.append(value)

    def _bind(self, namespace: Any, key: Any, value: Any, depth: int = _DEPTH) -> None:
        self._note(namespace, key, value)
        if isinstance(value, Tensor):
            self.tensors.append((key, value, len(self.keys) - 1))
        elif type(value) not in _SCALARS:
            self._visit(value, depth)

    def _visit(self, value: Any, depth: int) -> None:
        key = (id(value.__self__), value.__func__) if type(value) is MethodType else id(value)
        if type(value) in _SCALARS or key in self._seen:
            return
        self._seen[key] = value
        if isinstance(value, nn.Module):
            self._module(value)
        elif isinstance(value, Tensor):
            self.tensors.append(("a tensor", value, None))
        elif isinstance(value, (list, tuple)):
            if type(value) is list:
                self.lists[id(value)] = value, len(value)
            is_record = len(value) > _LONG and isinstance(value[0], Tensor) and not private.is_parameter(value[0])
            for item in value if depth and not is_record else ():
                if type(item) not in _SCALARS:
                    self._visit(item, depth - 1)
        elif isinstance(value, MethodType):
            self._function(value.__func__, value.__self__)
        elif isinstance(value, FunctionType):
            self._function(value, None)
        elif isinstance(value, functools.partial):
            self._visit((*value.args, *value.keywords.values()), _DEPTH + 1)
            if isinstance(value.func, MethodType):
                self._function(value.func.__func__, value.func.__self__, value.args, value.keywords)
            else:
                self._function(value.func, None, value.args, value.keywords)
        elif isinstance(value, torch.Generator):
            self.generators.append(value)
        elif depth and not isinstance(value, (type, ModuleType)):
            namespace = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            self.sizes.append((namespace, len(namespace)))
            for name, item in list(namespace.items()):
                self._bind(namespace, name, item, depth - 1)

    def _module(self, module: nn.Module) -> None:
        parameters, buffers, children = private.registries(module)
        attributes = vars(module)
        self.sizes.append((attributes, len(attributes)))
        if hooks := private.forward_hooks(module):
            self.hooks += [(attributes, key, each.copy()) for key, each in hooks.items()]
        for key in attributes.keys() - private.MODULE_INTERNALS:
            kind = type(value := attributes[key])
            if kind in _SCALARS or (kind is tuple and _SCALARS.issuperset(map(type, value))):
                self._note(attributes, key, value)
            else:
                self._bind(attributes, key, value, 1)
        for key, value in buffers.items():
            self.buffers[len(self.keys)] = module.training
            self._bind(buffers, key, value)
        for key, value in parameters.items():
            if value is not None:
                self.tensors.append((key, value, len(self.keys)))
            self._note(parameters, key, value)
        for key, value in children.items():
            self._note(children, key, value)
            self._visit(value, _DEPTH)

    def _function(self, function: Any, owner: Any, args: tuple[Any, ...] = (), keywords: Any = ()) -> None:
        while isinstance(function, FunctionType) and hasattr(
            function, "__wrapped__"
        ):  # sees through `torch.compile` and other decorators
            function = function.__wrapped__
        if type(function) is not FunctionType or _is_library(function.__module__):
            self._visit(function if owner is None else owner, _DEPTH)
            return
        code = function.__code__
        names = code.co_varnames[: code.co_argcount]
        given = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
        given |= (function.__kwdefaults__ or {}) | dict(keywords) | self._arguments
        given |= zip(names, args if owner is None else (owner, *args), strict=False)
        if not names:
            self._visit(owner, _DEPTH)
        cells = dict(zip(code.co_freevars, map(_Closure, function.__closure__ or ()), strict=True))

        def find(name: str) -> tuple[Any, Any]:
            if name in code.co_varnames or name in code.co_cellvars:
                return None, given.get(name, MISSING)
            namespace = cells.get(name, function.__globals__)
            return namespace, namespace.get(name, MISSING)

        for path in _paths(code):
            namespace, value = find(path[0][1])
            if value is MISSING or (namespace is None and id(value) in self._seen):
                continue
            if namespace is function.__globals__ and getattr(value, "__globals__", namespace) is not namespace:
                continue  # a function imported from a library
            steps = [(kind, find(key)[1] if kind == "name" else key) for kind, key in path[1:]]
            self._follow(namespace, path[0][1], value, steps)

    def _follow(self, namespace: Any, key: Any, value: Any, steps: list[tuple[str, Any]]) -> None:
        for kind, step in steps:
            if isinstance(value, ModuleType) and _is_library(value.__name__):
                return
            inner, found = _attribute(value, step) if kind == "attribute" else _item(value, step)
            if found is MISSING:
                break
            if isinstance(value, ModuleType) and isinstance(found, FunctionType):
                return
            if namespace is not None:
                self._note(namespace, key, value)
            if type(value) is list:
                self.lists[id(value)] = value, len(value)
            namespace, key, value = inner, step, found
        if namespace is not None and value is not MISSING:
            self._bind(namespace, key, value)
        else:
            self._visit(value, _DEPTH)


def _attribute(owner: Any, name: str) -> tuple[Any, Any]:
    """The namespace and value of `owner.name`, where finding them runs no code."""
    if isinstance(owner, (type, Tensor)):
        return None, MISSING
    registries = private.registries(owner) if isinstance(owner, nn.Module) else ()
    for namespace in (*registries, getattr(owner, "__dict__", {})):
        if name in namespace:
            return namespace, namespace[name]
    method = next((vars(kind)[name] for kind in type(owner).__mro__ if name in vars(kind)), None)
    return None, MethodType(method, owner) if type(method) is FunctionType else MISSING


def _item(owner: Any, index: Any) -> tuple[Any, Any]:
    containers = (list, tuple, dict, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList)
    if isinstance(owner, containers) and not isinstance(owner, defaultdict) and type(index) in (int, str):
        with contextlib.suppress(LookupError, TypeError):
            return owner if type(owner) is dict else None, owner[index]
    return None, MISSING
