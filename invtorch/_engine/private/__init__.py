"""Every private PyTorch name that the library uses. Each has a test, most of them in `tests/test_private.py`.

A name that a later PyTorch lacks disables only what needs it. Without one that every replay needs, layers run as
plain autograd, and say so.
"""

from .autograd import (
    after_backward,
    backward_id,
    decorate_recomputation,
    graph_is_retained,
    is_below_autograd,
    is_inside_function,
    is_newest_result,
    pop_saving_hooks,
    push_saving_hooks,
    saver,
    savers_above,
    set_grad_enabled,
    without_autograd,
)
from .compilers import (
    graph_trees,
    in_compiled_autograd,
    is_compiled_class,
    is_compiled_function,
    is_exporting,
    may_optimise_scripts,
    never_compiled,
    same_iteration,
    set_compiler,
    uncompiled,
    undo_script_optimisation,
)
from .distributions import forget_inverse, has_cache
from .lookup import MISSING
from .modules import (
    COMPILED_CALL,
    MODULE_INTERNALS,
    REPLICATE,
    KeepsBufferDtype,
    children,
    has_any_hook,
    hook_options_in,
    is_bare_call,
    is_built,
    is_fsdp_class,
    is_inside_fsdp_unit,
    registries_in,
    runs_code_before_forward,
    watch_module_calls,
    weight_dtype,
)
from .ownership import has_known_address, is_sole_owner
from .switches import SWITCHES, is_any_autocast_enabled, rounds_products, without_autocast, without_dispatch_modes
from .tensors import (
    allocations,
    base,
    condition,
    inner_tensors,
    is_cut_off,
    is_parameter,
    is_profiling,
    map_any_tree,
    root,
    saved_version,
    signature,
    version,
    versions,
    with_ragged_size,
    without_subclasses,
)
from .transforms import hooks_are_refused, is_batched, is_tracing, outside_transforms
from .trap import CAN_FREE, decoy, on_trap, set_data, without_trap
