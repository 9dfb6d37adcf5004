"""Hands each keyword of the context to the layers and subnetworks whose signatures take it."""

import inspect
import weakref
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from ._engine import uncompiled

Keywords = frozenset[str] | None  # None: any


class _Known(NamedTuple):
    """The keywords of a method. They hold while its function has this `code`, which `autoreload` may replace."""

    keywords: Keywords
    link: weakref.ref[Any]  # to the function inside the method's decorators
    code: CodeType | None


_of_methods: dict[int, _Known] = {}  # by the id of the function, since its closure may hold a model


def _inspect(function: Callable[..., Any], skip: int) -> Keywords:
    names = []
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            return None
        if parameter.kind is parameter.KEYWORD_ONLY or (
            parameter.kind is parameter.POSITIONAL_OR_KEYWORD and index >= skip
        ):
            names.append(parameter.name)
    return frozenset(names)


def _inspect_method(function: Any) -> _Known:
    inner = unwrapped if inspect.isfunction(unwrapped := inspect.unwrap(function)) else function
    weakref.finalize(function, _of_methods.pop, id(function), None)
    _of_methods[id(function)] = _Known(_inspect(function, 2), weakref.ref(inner), getattr(inner, "__code__", None))
    return _of_methods[id(function)]


def optional_in(method: Any) -> frozenset[str]:
    """The keywords that a method has defaults for, so that it would not complain if they were dropped.

    It runs as the class is made, when `inspect.signature` could fail on an annotation that names a later class.
    """
    if not hasattr(method := inspect.unwrap(method), "__code__"):
        return frozenset()
    count = method.__code__.co_argcount
    positional = method.__code__.co_varnames[count - len(method.__defaults__ or ()) : count]
    return frozenset([*positional, *(method.__kwdefaults__ or ())])


def _inspect_script(function: Any) -> Keywords:
    """The keywords in a TorchScript schema, which stands in for a signature. A method's schema lists `self` first."""
    skip = 2 if isinstance(function, torch.ScriptMethod) else 1
    return frozenset(argument.name for argument in function.schema.arguments[skip:])


def keywords_of(target: Any) -> Keywords:
    """The context that a layer, a module or a function takes. Its first argument is the input."""
    target = uncompiled(target)
    if hasattr(target, "_keywords"):
        keywords = target._keywords()
        return keywords | target._forward_keywords if target._forward_keywords and keywords is not None else keywords
    if isinstance(target, nn.Module):
        target = target.forward
    if isinstance(target, BuiltinFunctionType):
        return frozenset()
    try:
        is_method = isinstance(target, MethodType) and not torch.compiler.is_compiling()
        if is_method and type(target.__func__).__weakrefoffset__:  # Those of mypyc take no weak reference.
            known = _of_methods.get(id(target.__func__))
            if known is None or known.code is not getattr(known.link(), "__code__", None):
                known = _inspect_method(target.__func__)
            return known.keywords
        if isinstance(target, (torch.ScriptMethod, torch.ScriptFunction)):
            return _inspect_script(target)
        return _inspect(target, 1)
    except ValueError:  # Functions that are written in C, such as `Tensor.tanh`, have no signature.
        if isinstance(target, MethodType):
            raise TypeError(
                f"A method of {type(target.__self__).__name__} has no signature, as under mypyc, so its keywords are "
                "unknown. Override it in a subclass that is not compiled, and name them there."
            ) from None
        return frozenset()


def union_of(targets: Iterable[Any]) -> Keywords:
    union: frozenset[str] = frozenset()
    for target in targets:
        keywords = keywords_of(target)
        if keywords is None:
            return None
        union = union | keywords
    return union


def select(target: Any, context: dict[str, Any]) -> dict[str, Any]:
    keywords = keywords_of(target) if context else None
    return context if keywords is None else {key: value for key, value in context.items() if key in keywords}


def bypassing_forward(layer: Any, context: dict[str, Any]) -> dict[str, Any]:
    """`context` without the keywords that only the layer's own `forward` takes."""
    keywords = layer._keywords()
    unread = () if keywords is None else layer._forward_keywords - keywords
    return {key: value for key, value in context.items() if key not in unread}


def refuse_unused(layer: nn.Module, context: dict[str, Any]) -> None:
    taken = context and select(layer, context)
    for key in context:
        if key not in taken:
            raise TypeError(
                f"{type(layer).__name__} got the keyword {key!r}, which nothing in it takes. Context reaches "
                "the layers and subnetworks whose signatures name it or have **kwargs. If only the `forward` of an "
                "invertible layer reads it, give it a default there."
            )
