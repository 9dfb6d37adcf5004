"""Finds the state that a call can depend on, without running it (rule 6).

A module leads to all that it holds. A function leads to its variables, and to the parts of them that its code
names: `self.blocks[i]` leads to that one block, so a closure over a deep model costs no more than one over the
block. A module that the search misses is added when it is called (see `steps.calls`).
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Sequence, Set
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import private
from ..basics.trees import LONG
from .mentions import (
    SCALARS,
    Mentions,
    class_members,
    is_decorator,
    is_library,
    is_users_code,
    mentioned_parts,
    names_in,
    names_in_member,
    needs_only_self,
    operands_in,
    overridden_members,
    referent,
    state_globals,
    warn_if_closure,
)
from .places import ABSENT, Attribute, Cell, Contents, Entry, GeneratorState, Log, Place, ScriptCode
from .verdicts import WRITTEN

_SEQUENCES = frozenset({list, set, deque})
_STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})
_ENTRIES = "forward", "function"  # the methods that make a module's call
_TRACED = "torch.fx.", "torch.export."  # Their modules run a graph, which may call the user's functions.
DEPTH = 3  # of containers and plain objects. Beyond that lie data sets and trainers.


class Search:
    """Each `visit` returns what a replay is to see in place of the value. Subclasses decide that for tensors."""

    follows_names = True  # False searches all that a function's variables hold

    arguments: Sequence[Any] = ()  # of the call, which its code may use as indices
    has_user_code = False  # which may call modules that the search cannot see
    has_compiled_code = False
    has_cuda_graph = False  # of `make_graphed_callables`
    has_hooks = False
    names_statistics = False  # whether the code that it has read names the running statistics of a normalisation layer
    is_collective = False  # whether a call may communicate with other ranks, which then have to make it too
    sharded: Set[int] = frozenset()  # ids of the modules whose parameters FSDP gathers during the call
    may_lead_to_model = False  # True once it holds something other than scalars, tensors and submodules
    # Lists that functions name, and whether a module holds each. They are not wound back, for an inverse may read them.
    function_lists: Sequence[tuple[list[Any], bool]] = ()
    absent: Sequence[Entry] = ()  # attributes that a function may set, and that are not there yet
    recurrents: Sequence[weakref.ref[Any]] = ()  # PyTorch's recurrent layers
    invertibles: Sequence[weakref.ref[nn.Module]] = ()  # the modules that have an `inverse`
    naming_data: Sequence[weakref.ref[nn.Module]] = ()  # those whose `forward` or `function` names `data`

    def __init__(self) -> None:
        # Most containers hold no tensor but parameters, so a replay can see the very objects that forward saw.
        self.dicts: list[dict[Any, Any]] = []
        self.lists: list[list[Any]] = []  # likewise
        self.fixed_keys: set[int] = set()  # ids of `dicts` in which nothing is renamed: those of PyTorch's modules
        self.watched: list[Tensor] = []  # the parameters in those, and whatever a subclass adds
        self.places: list[tuple[Place, Any]] = []  # every other piece of state, with its value
        self.module_ids: set[int] = set()
        self.untested: list[Any] = []  # the modules and the code that the call is to test for rebinding
        self.seen: dict[Any, Any] = {}  # holds the objects, so that no id comes twice

    def tensor(self, tensor: Tensor, name: Any, can_rebind: bool) -> Any:
        raise NotImplementedError

    def buffer(self, tensor: Tensor, name: str, module: nn.Module) -> Any:
        return self.tensor(tensor, name, can_rebind=True)

    def buffers(self, module: nn.Module, buffers: dict[str, Any]) -> None:
        contents = {name: each if each is None else self.buffer(each, name, module) for name, each in buffers.items()}
        self.places.append((Contents(buffers), contents))

    def may_use_statistics(self, module: nn.Module) -> bool:
        """Whether its hooks, or code that was found before `module`, may read or write its buffers."""
        return self.names_statistics or any(private.registries_in(vars(module))[3:])

    def may_write_data(self, module: nn.Module) -> bool:
        """Whether `module` or one around it names `data`, through which it may write the module's parameters."""
        around = [each for link in self.naming_data if (each := link()) is not None]
        return any(inner is module for each in around for inner in each.modules())

    def frozen_parameters(self, module: nn.Module, parameters: dict[str, Any]) -> None:
        """Notes that `module` has frozen parameters, and that its calls may write them."""

    def odd_parameters(self, parameters: dict[str, Any]) -> None:
        """Visits a module's parameters, if one of them is not just an `nn.Parameter`."""
        self._contents(parameters, None, DEPTH)

    def sharded_parameters(self, parameters: dict[str, Any]) -> None:
        """Visits the parameters of one of the `sharded` modules, whether or not they are gathered at the moment."""
        self.odd_parameters(parameters)

    def visit(self, value: Any, name: Any = None, depth: int = DEPTH, can_rebind: bool = True) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind in weakref.ProxyTypes:
            replacement = self.visit(target := referent(value), name, depth, can_rebind)
            return value if replacement is target else replacement
        if isinstance(value, Tensor):
            return self.tensor(value, name, can_rebind)
        if isinstance(value, tuple):
            if depth == 0 or len(value) > LONG or SCALARS.issuperset(map(type, value)):
                return value
            items = tuple([self.visit(item, name, depth - 1, can_rebind=False) for item in value])
            return items if kind is tuple else value
        if id(value) in self.seen:
            return value
        if issubclass(kind, nn.Module):  # A wrapper or a mock can fool `isinstance`. It counts as a plain object.
            self.module(value)
        elif kind is FunctionType or kind is MethodType or kind is functools.partial:
            self.function(value)
        elif kind is torch.jit.ScriptFunction:
            self.has_user_code = True
            self.places.append((ScriptCode(value), None))
        elif kind is torch.Generator:
            self.seen[id(value)] = value
            self.places.append((GeneratorState(value), value.get_state()))
        elif depth and not isinstance(value, (type, ModuleType)) and not _is_bookkeeping(kind):
            self.seen[id(value)] = value
            if callable(value):
                self.has_user_code = True
                if isinstance(value, (FunctionType, MethodType)):  # It says so, as those of wrapt and Nuitka do.
                    self.function(value)
                if hasattr(kind, "__code__"):
                    warn_if_closure(value)
            if kind in _SEQUENCES or issubclass(kind, (list, dict)):
                self._contents(value, name, depth)
            elif type(getattr(value, "__dict__", None)) is dict:
                self._contents(vars(value), name, depth)
        return value

    def module(self, root: nn.Module) -> None:
        seen, dicts, modules = self.seen, self.dicts, [root]
        seen[id(root)] = root
        for module in modules:
            class_: Any = type(module)
            if kind := _kind_of(class_):
                self._note_class(module, kind)
                if kind.is_scripted:
                    self._scripted(module)
                    continue
            attributes = module.__dict__
            if kind is None:
                self.fixed_keys.add(id(attributes))
            parameters, buffers, children, pre_hooks, hooks = private.registries_in(attributes)
            dicts += children, pre_hooks, hooks
            if id(module) in self.sharded:
                self.sharded_parameters(parameters)
            else:
                has_frozen = False
                for parameter in parameters.values():
                    if type(parameter) is nn.Parameter and not parameter.is_inference():
                        self.watched.append(parameter)
                        has_frozen |= not parameter.requires_grad
                    elif parameter is not None:
                        self.odd_parameters(parameters)
                        break
                else:
                    dicts.append(parameters)
                    if has_frozen and WRITTEN.get((id(module), module.training), True):  # True until it is known
                        self.frozen_parameters(module, parameters)
            if buffers:
                self.buffers(module, buffers)
            else:
                dicts.append(buffers)
            if pre_hooks or hooks:
                self.has_user_code = self.has_hooks = True
                dicts += private.hook_options_in(attributes)
            self._attributes(attributes)
            for child in children.values():
                if id(child) not in seen and child is not None:
                    seen[id(child)] = child
                    modules.append(child)
        self.module_ids.update(map(id, modules))
        self.untested += modules

    def _attributes(self, attributes: dict[str, Any]) -> None:
        contents, visited = attributes.copy(), []
        for name in attributes.keys() - private.MODULE_INTERNALS:
            kind = type(value := attributes[name])
            if kind not in SCALARS and not (kind is tuple and SCALARS.issuperset(map(type, value))):
                contents[name] = self.visit(value, name, DEPTH - 1)
                visited.append(value)
        self.has_compiled_code |= attributes.get(private.COMPILED_CALL) is not None
        self._note_container(attributes, contents, visited)

    def _note_container(self, container: Any, contents: Any, visited: list[Any] | None) -> None:
        """`contents` are what a replay is to see, and `visited` the items that are no scalars, if that is known."""
        self.may_lead_to_model = self.may_lead_to_model or bool(visited)
        if visited is None or type(container) not in (dict, list) or (visited and _has_tensor(visited)):
            self.places.append((Contents(container), contents))
        else:
            (self.dicts if type(container) is dict else self.lists).append(container)

    def _note_class(self, module: nn.Module, kind: _Kind) -> None:
        """Notes what is special about the class of `module`."""
        self.has_user_code |= kind.is_users
        self.has_compiled_code |= kind.is_compiled
        self.names_statistics |= kind.names_statistics
        if kind.names_data:
            self.naming_data = [*self.naming_data, weakref.ref(module)]
        if kind.has_inverse:
            self.invertibles = [*self.invertibles, weakref.ref(module)]
        if kind.is_recurrent:
            self.recurrents = [*self.recurrents, weakref.ref(module)]
        if kind.is_sharded and not private.is_inside_fsdp_unit(module):
            self.sharded = self.sharded | set(map(id, module.modules()))
        self.is_collective |= kind.is_synchronised and module.training

    def _scripted(self, module: nn.Module) -> None:
        """Visits a TorchScript module, which keeps its state outside Python."""
        self.has_user_code = True
        self.places.append((ScriptCode(module), None))
        tensors = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
        for name, value in (("training", module.training), *tensors):
            self.places.append((Attribute(module, name), self.visit(value, name)))
        for child in module.children():
            self.visit(child)

    def _contents(self, container: Any, name: Any, depth: int) -> None:
        if type(container) is list and len(container) > LONG:
            self.may_lead_to_model = True
            return self.places.append((log := Log(container), log.read()))
        contents = Contents(container).read()
        visited = None
        if len(contents) <= LONG:
            visited = []
            for key, item in contents.items() if type(contents) is dict else enumerate(contents):
                if type(item) not in SCALARS:
                    contents[key] = self.visit(item, key if type(key) is str else name, depth - 1)
                    visited.append(item)
        return self._note_container(container, contents, visited)

    # Functions

    def function(self, function: Any) -> None:
        if type(function) is MethodType and id(function.__self__) in self.seen and needs_only_self(function.__func__):
            if is_users_code(function.__func__):  # It may be set on an instance of PyTorch's own class.
                self._note_code(function.__func__)
            return
        variables: list[tuple[Place | None, str, Any]] = []
        while type(function) is not FunctionType or hasattr(function, "__wrapped__"):
            if isinstance(function, MethodType):
                variables.append((None, "self", function.__self__))
                function = function.__func__
            elif type(function) is functools.partial:
                variables += [(None, "an argument", each) for each in (*function.args, *function.keywords.values())]
                function = function.func
            elif is_decorator(function):
                self.has_compiled_code = self.has_compiled_code or private.is_compiled_function(function)
                if is_users_code(function):
                    self._note_code(function)
                function = function.__wrapped__
            else:
                break
        if type(function) is not FunctionType or is_library(function.__module__):
            for _, name, value in variables:
                self.visit(value, name, can_rebind=False)
            if type(function) is not FunctionType:
                self.visit(function)
            elif function.__module__ == torch.cuda.make_graphed_callables.__module__:
                self.has_cuda_graph = True
        elif (key := (function, *[id(value) for _, _, value in variables])) not in self.seen:
            self.seen[key] = variables
            self._variables(function, variables)

    def _note_code(self, function: Any) -> None:
        """Notes a function of the user's whose variables are not searched."""
        self.has_user_code = True
        self.names_statistics |= not _STATISTICS.isdisjoint(names_in(function.__code__))

    def _variables(self, function: FunctionType, variables: list[tuple[Place | None, str, Any]]) -> None:
        self.has_user_code = True
        self.untested.append(function.__code__)
        names, namespace = names_in(function.__code__), function.__globals__
        self.names_statistics |= not _STATISTICS.isdisjoint(names)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            variables.append((None, "a default argument", default))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if (value := Cell(cell).read()) is not ABSENT:
                variables.append((Cell(cell), name, value))
        for name in state_globals(function):
            variables.append((Entry(namespace, name), name, namespace[name]))
        if variables:
            values = *self.arguments, *[value for _, _, value in variables]
            indices = {each for each in values if type(each) in (int, str)}
            stored = operands_in(function.__code__, "STORE_ATTR")
            self._follow(variables, Mentions(function.__code__, names, stored, indices), DEPTH)

    def _follow(
        self, parts: list[tuple[Place | None, Any, Any]], mentions: Mentions, depth: int, owner: Any = None
    ) -> None:
        """Visits the parts of each value that the code mentions, or the whole value if it mentions none."""
        for place, name, value in parts:
            if id(value) not in self.seen and (id(value), mentions.names) not in self.seen and value is not ABSENT:
                is_split = depth and (self.follows_names or type(value) is ModuleType)
                inner = mentioned_parts(value, name, mentions) if is_split else []
                if type(value) is list:
                    self.function_lists = [*self.function_lists, (value, isinstance(owner, nn.Module))]
                if inner or type(value) in _SEQUENCES:
                    self.seen[id(value), mentions.names] = value
                if inner:
                    if mentions.stored and type(attributes := getattr(value, "__dict__", None)) is dict:
                        absent = mentions.stored - attributes.keys()
                        self.absent = [*self.absent, *(Entry(attributes, each) for each in absent)]
                    self._follow(inner, mentions, depth if isinstance(value, nn.Module) else depth - 1, value)
                elif type(value) in _SEQUENCES:
                    self.visit(tuple(value) if len(value) <= LONG else (), name, depth)
                else:
                    value = self.visit(value, name, depth, can_rebind=place is not None)
            elif isinstance(value, Tensor):
                value = self.visit(value, name, depth, can_rebind=place is not None)
            if place is not None:
                self.places.append((place, value))


def _has_tensor(items: Any) -> bool:
    """Whether there is a tensor among `items`, or in a tuple among them."""
    for each in items:
        item = referent(each) if type(each) in weakref.ProxyTypes else each
        if isinstance(item, Tensor) or (isinstance(item, tuple) and _has_tensor(item[:LONG])):
            return True
    return False


def _is_bookkeeping(kind: type) -> bool:
    """Whether the class is one of `torch.distributed`, whose objects are not wound back.

    FSDP's hooks lead to its record of where the training step stands, and a replay must see that as it is by then.
    """
    return f"{kind.__module__}".startswith("torch.distributed.")


def forget_classes() -> None:
    """Empties the caches of classes. They could keep a model alive, since a parametrized module's class holds it."""
    for cache in (class_members, overridden_members, needs_only_self, _kind_of):
        cache.cache_clear()


class _Kind(NamedTuple):
    is_users: bool
    is_compiled: bool
    is_scripted: bool
    is_recurrent: bool
    has_inverse: bool
    names_statistics: bool
    names_data: bool
    is_sharded: bool
    is_synchronised: bool


@functools.lru_cache(maxsize=1024)
def _kind_of(kind: Any) -> _Kind | None:
    """What is special about a class of modules, or None for PyTorch's ordinary ones."""
    has_users_forward = is_users_code(getattr(kind, "forward", None))  # which may be a patch of PyTorch's own class
    bases = [base for base in kind.__mro__ if not base.__module__.startswith("torch.nn.modules.")]
    homes = [base.__module__ for base in kind.__mro__[:-1]]
    names = [names_in_member(each) for base in bases for each in vars(base).values()]
    names += [names_in(kind.forward.__code__)] if has_users_forward else []
    found = _Kind(
        is_users=has_users_forward or not all(is_library(home) and not home.startswith(_TRACED) for home in homes),
        is_compiled=private.is_compiled_class(kind),
        is_scripted=issubclass(kind, torch.jit.ScriptModule),
        is_recurrent=issubclass(kind, nn.RNNBase),
        has_inverse=hasattr(kind, "inverse"),
        names_statistics=any(_STATISTICS & each for each in names),
        names_data=any("data" in names_in_member(vars(base).get(name)) for base in bases for name in _ENTRIES),
        is_sharded=private.is_fsdp_class(kind),
        is_synchronised=issubclass(kind, nn.SyncBatchNorm),
    )
    return found if any(found) else None
