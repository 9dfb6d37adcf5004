"""Why a step keeps its input, or is left as plain autograd, and what would change that. `diagnose` shows them."""

from __future__ import annotations


class Reason(str):
    fix: str  # empty if it has to be so

    def __new__(cls, why: str, fix: str = "") -> Reason:
        reason = super().__new__(cls, why)
        reason.fix = fix
        return reason


# Options

KEEP_INPUT = Reason("`keep_input=True`", "Set `keep_input=False`, on the layer or on the chain that it begins.")
NOT_INVERTIBLE = Reason("`invertible=False`", "Give it an inverse, and set `invertible=True`.")
NO_CHECKPOINT = Reason("`checkpoint=False`", "Set `invertible=True`.")
FITS_BUDGET = Reason("it fits the budget", "Lower `budget`.")
START_OF_MENDING = Reason(
    "`tolerance` recomputes from it", "Let each layer take the very outputs of the one before, with nothing between."
)
START_OF_SCAN = Reason("`scan` recomputes from it", "Beyond the first state, give `scan` an inverse.")

# The input cannot be rebuilt

NOT_PLAIN = Reason("it is a parameter, or not a plain dense tensor", "Pass it by keyword, or pass a dense copy.")
NOT_FLOATING = Reason("it is not a floating-point tensor", "Pass it by keyword, as context.")
EXPANDED = Reason("it is expanded, or empty", "Pass it by keyword, as context.")
SLICE = Reason("it is a slice of a larger tensor", "Pass a clone, so that the larger tensor can go.")
GIVEN_TWICE = Reason("the call gets it more than once", "Pass a clone for one of them.")
NOT_FINITE = Reason("it is not finite", "Remove the overflow, or use bfloat16 in place of float16.")
OUTPUT_NOT_FINITE = Reason("an output is not finite", NOT_FINITE.fix)
MAY_OVERFLOW = Reason("float16 may overflow, which on this device shows only in backward", "Use bfloat16.")

# The caller's tensor cannot be freed

_DELETE = "It goes when nothing holds it, so delete your own references."
HELD = Reason(
    "another tensor or operation holds its storage",
    "If the operation before saves its result, as ReLU and tanh do, move it into the layer or leave it out. "
    "Otherwise drop the view or the reference that holds it.",
)
SHARED = Reason("its memory is shared with NumPy or another process", "Pass a clone, and drop the original.")
REBUILT_BEFORE = Reason("it was rebuilt once, and rounding must not pile up", _DELETE)
COMPILED = Reason("it comes from compiled code", _DELETE)
PINNED = Reason("a CUDA graph reads it at this address")
CANNOT_FREE = Reason("this version of PyTorch cannot tell who holds its storage", _DELETE)

# The step cannot be replayed

_ONCE = "If only the first call does so, later steps are not affected."
NO_GRADIENT = Reason("no output needs a gradient")
CHANGED_ARGUMENT = Reason("an argument was changed in place", "Use out-of-place operations, such as `inplace=False`.")
CHANGED_SAVED = Reason("a tensor was changed in place after it was saved", CHANGED_ARGUMENT.fix)
CHANGED_WEIGHT = Reason(
    "the call changed a parameter, or a tensor that is no buffer, in place", f"Make it a buffer. {_ONCE}"
)
SWITCHED_FLAG = Reason("the call switched a flag, as one does that initialises a layer", _ONCE)
LAZY = Reason("the call initialised a lazy module", _ONCE)
RECURRENT_DROPOUT = Reason(
    "cuDNN's dropout between recurrent layers cannot be drawn again",
    "Use recurrent modules of one layer each, with `nn.Dropout` between them.",
)
UNSTEADY = Reason("the loop began to draw random numbers or to change state")
