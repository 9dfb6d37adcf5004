"""Makes a layer of any module that has an inverse."""

from typing import Any

from torch import Tensor, nn

from . import _context
from ._engine import uncompiled
from ._module import InvertibleModule


class InvertibleWrapper(InvertibleModule):
    """An `InvertibleModule` whose `function` is `module` and whose `inverse` is `module.inverse`.

    If the module has a `log_det` method, `logdet=True` works too. The options are `InvertibleModule`'s.

    >>> import torch
    >>> class Double(nn.Module):
    ...     def forward(self, x):
    ...         return x * 2
    ...     def inverse(self, y):
    ...         return y / 2
    >>> InvertibleWrapper(Double()).check_inverse(torch.randn(3))
    True
    """

    def __init__(
        self,
        module: nn.Module,
        invertible: bool = True,
        checkpoint: bool = True,
        *,
        keep_input: bool = False,
        check: bool = True,
    ) -> None:
        super().__init__(invertible, checkpoint, keep_input=keep_input, check=check)
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"InvertibleWrapper takes an nn.Module, not a {type(module).__name__}. For a pair of functions, "
                "use `invertible_checkpoint`."
            )
        if self.invertible and not callable(getattr(module, "inverse", None)):
            raise TypeError(
                f"{type(module).__name__} has no `inverse` method. Write one, or pass `invertible=False` for "
                "ordinary checkpointing."
            )
        self.module: Any = module

    def function(self, *inputs: Any, **context: Any) -> Any:
        return self.module(*inputs, **context)

    def inverse(self, *outputs: Any, **context: Any) -> Any:
        return self.module.inverse(*outputs, **context)

    def log_det(self, *inputs: Any, **context: Any) -> Tensor:
        if not hasattr(self.module, "log_det"):
            raise NotImplementedError(
                f"{type(self.module).__name__} has no log-determinant. For `logdet=True`, give it a method "
                "`log_det(self, *inputs, **context)` that returns log |det J|, one value per sample."
            )
        return self.module.log_det(*inputs, **context)

    def _keywords(self) -> _context.Keywords:
        if isinstance(inner := uncompiled(self.module), InvertibleModule):
            return inner._keywords()  # without those of its own `forward`, which its `inverse` would refuse
        return _context.keywords_of(inner)
