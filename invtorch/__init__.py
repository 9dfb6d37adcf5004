"""Train PyTorch networks in activation memory that does not grow with depth."""

import warnings

# NumPy is optional for PyTorch and unused here, but without it `import torch` warns.
warnings.filterwarnings("ignore", "Failed to initialize NumPy", UserWarning)

from . import convert as convert
from . import nn as nn  # not in `__all__`, or `import *` would hide `torch.nn`
from ._diagnose import diagnose
from ._engine import InversionError, InversionWarning, disabled, invertible_checkpoint, remember, replaying, reuse
from ._module import InvertibleModule
from ._scan import scan
from ._sequential import InvertibleSequential
from ._wrapper import InvertibleWrapper
from .nn import InvertibleLinear

__all__ = [
    "InversionError",
    "InversionWarning",
    "InvertibleLinear",
    "InvertibleModule",
    "InvertibleSequential",
    "InvertibleWrapper",
    "diagnose",
    "disabled",
    "invertible_checkpoint",
    "remember",
    "replaying",
    "reuse",
    "scan",
]
