"""Why a step keeps its input, or is left as plain autograd, and what would change that. `diagnose` shows them."""

FIXES: dict[str, str] = {}  # by the reason. One is empty if it has to be so.


def _reason(why: str, fix: str = "") -> str:
    FIXES[why] = fix
    return why


# Options

KEEP_INPUT = _reason(
    "`keep_input=True`", "Set `keep_input=False`, on the layer or on the chain or `UNet` that it begins."
)
NOT_INVERTIBLE = _reason(
    "`invertible=False`", "If it has an inverse, set `invertible=True`, on the layer and on any chain around it."
)
NO_CHECKPOINT = _reason("`checkpoint=False`", "Set `invertible=True`.")
FITS_BUDGET = _reason("it fits the budget", "Lower `budget`.")
START_OF_MENDING = _reason(
    "`tolerance` recomputes from it",
    "Let each layer take the very outputs of one layer before it, with nothing between.",
)
START_OF_SCAN = _reason(
    "`scan` recomputes from it", "Beyond the first state, give `scan` an inverse. Merge loops that follow each other."
)
GAINS_NOTHING = _reason(
    "the first training step found that converting the flow gains nothing, so it runs as the original",
    "If that step was unlike the others, as with frozen layers, call `remove()` on the handle and convert again.",
)

# The input cannot be rebuilt

NOT_PLAIN = _reason(
    "it is a parameter, or not a plain dense tensor",
    "Pass it by keyword, or pass a dense copy: `x.to_local()` for a DTensor, `x.values()` for a jagged tensor, and "
    "`x.as_subclass(torch.Tensor)` for another subclass.",
)
NOT_FLOATING = _reason("it is not a floating-point tensor", "Pass it by keyword, as context.")
EXPANDED = _reason("it is expanded, or empty", "Pass it by keyword, as context.")
SLICE = _reason(
    "it is a slice of a larger tensor",
    "If a layer or a step of `scan` made it, return a clone from that function. Otherwise pass a clone, so that the "
    "larger tensor can go.",
)
GIVEN_TWICE = _reason("the call gets it more than once", "Pass a clone for one of them.")
PROJECTED = _reason("the layer projects it, and cannot rebuild it")
NO_CHEAP_INVERSE = _reason("the converted layer has no cheap inverse, so it is checkpointed")
START_OF_FLOW = _reason("the converted flow recomputes from it, or it may be the caller's")
NOT_FINITE = _reason("it is not finite", "Remove the overflow, or use bfloat16 in place of float16.")
OUTPUT_NOT_FINITE = _reason("an output is not finite", FIXES[NOT_FINITE])
MAY_OVERFLOW = _reason("float16 may overflow, which on this device shows only in backward", "Use bfloat16.")

# The caller's tensor cannot be freed

_DELETE = "It goes when nothing holds it, so delete your own references."
HELD = _reason(
    "another tensor or operation holds its storage",
    "If the operation before saves its result, as ReLU and tanh do, move it into the layer or leave it out. "
    "Otherwise drop the view or the reference that holds it.",
)
SHARED = _reason("its memory is shared with NumPy or another process", "Pass a clone, and drop the original.")
REBUILT_BEFORE = _reason("it was rebuilt once, and rounding must not pile up", _DELETE)
COMPILED = _reason("it comes from compiled code", _DELETE)
COLLECTIVE = _reason("all ranks would have to read it together", _DELETE)
PINNED = _reason("a CUDA graph, another process, CuPy or Numba may know its address")
BUFFER = _reason("it is a buffer that a replay reads")
CANNOT_FREE = _reason("this version of PyTorch cannot tell who holds its storage", _DELETE)

# The step cannot be replayed

_ONCE = "If only the first call does so, later steps are not affected."
NO_GRADIENT = _reason("no output needs a gradient")
HIDDEN_OUTPUTS = _reason(
    "it returned no tensor, or only inside an object, such as a dataclass or a TensorDict",
    "Take the tensors as arguments of their own, and return them in a tuple.",
)
CHANGED_ARGUMENT = _reason("an argument was changed in place", "Use out-of-place operations, such as `inplace=False`.")
CHANGED_SAVED = _reason("a tensor was changed in place after it was saved", FIXES[CHANGED_ARGUMENT])
CHANGED_WEIGHT = _reason(
    "the call changed a parameter, or a tensor that is no buffer, in place",
    "If it is a record, return its values instead. If it is trained, change it before the call. Otherwise make it a "
    "buffer that only its module's `forward` names, and call that module. If the call registers a parametrization, as "
    "PEFT's LoRA does on experts, first call `torch.__future__.set_swap_module_params_on_conversion(True)`. " + _ONCE,
)
CHANGED_SPARSE = _reason(
    "the call wrote to a sparse COO tensor, as PyTorch Geometric does to mark an adjacency as coalesced",
    "Pass `adjacency.to_sparse_csr()`, or an `edge_index`.",
)
SWITCHED_FLAG = _reason("the call switched a flag, as one does that initialises a layer", _ONCE)
LAZY = _reason("the call initialised a lazy module", _ONCE)
RECURRENT_DROPOUT = _reason(
    "cuDNN's dropout between recurrent layers cannot be drawn again",
    "Use recurrent modules of one layer each, with `nn.Dropout` between them.",
)
GRAPHED = _reason(
    "`make_graphed_callables` keeps a subnetwork's activations in its graph",
    "Capture the whole step in one `torch.cuda.graph` instead.",
)
NESTED = _reason(
    "it runs inside a step of another layer, as plain autograd",
    "Where you can, make each a layer of the chain itself. `InvertibleSequential(*[layer] * steps)` repeats one.",
)
UNSTEADY = _reason("the loop began to draw random numbers or to change state")

# A lossless step stores what its inverse cannot work out

LOST = _reason(
    "elements that are too large for exact sums, or off their grid",
    "Scale the input and the updates to stay well below 256, and put no other layer between exact ones.",
)
EDITED = _reason("changes in place to the hidden state between converted blocks", "Move them into the blocks.")
SHIFTED_OUT = _reason("the bits that each converted block stores", "Lower `bits`.")
