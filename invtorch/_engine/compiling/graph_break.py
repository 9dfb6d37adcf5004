"""The way out of a Dynamo trace. It has a module of its own because importing Dynamo takes a second."""

from collections.abc import Callable
from typing import Any

import torch

from .. import private
from ..scope import scope


# `fullgraph=True` stops at this function and quotes its name, so the name gives the fix.
@torch.compiler.disable(recursive=False)
def invtorch_needs_fullgraph_false_or_compile_only_the_subnetworks(
    fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    compiler = private.set_compiler(None)
    try:
        with scope(compiler=compiler):
            return fn(*args, **kwargs)
    finally:
        private.set_compiler(compiler)
