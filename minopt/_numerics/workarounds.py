"""Workarounds for XLA and JAX. None of them changes what a program computes.

Each docstring says what goes wrong without the workaround, on which JAX that was seen, and when it
can go. Where a short test can show the problem, `tests/integration/test_workarounds.py` has one,
which is skipped with a message on a JAX that no longer needs the workaround.
"""

import functools
import itertools
import string
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental.xla_metadata import set_xla_metadata

from .types import Array

T = TypeVar("T")

# What a GPU's compiler does.


@jax.custom_jvp
def keep_rounding(x: Array) -> Array:
    """Returns the 16-bit floats `x` unchanged, but keeps XLA from undoing the cast that made them.

    XLA's GPU compiler removes a cast from float32 to 16 bits together with a cast back, wherever
    in the program the two were written (jax 0.10.2). A float16 overflow would then go unseen, and
    a master copy would equal its own rounding. An operation on the bits keeps the two casts apart,
    and this one only turns one NaN into another. It can go if `xla_allow_excess_precision` is ever
    off by default.
    """
    bits = lax.bitcast_convert_type(x, jnp.uint16)
    return lax.bitcast_convert_type(jnp.minimum(bits, np.uint16(0xFFFE)), x.dtype)


keep_rounding.defjvps(lambda tangent, result, x: tangent)


def recompute_from(tree: T) -> T:
    """Returns `tree` unchanged, but makes XLA compute anew whatever is computed from it.

    XLA merges equal computations, and stores their result if it is needed in two kernels. For a
    large array that is cheap to compute, that costs more memory than it saves time (jax 0.10.2).
    It can go when XLA repeats such a computation by itself.
    """
    return lax.optimization_barrier(tree)


# What a CPU's compiler does.


def hide_constant_on_cpu(value: np.ndarray) -> Array:
    """Returns a small constant array whose value a CPU's compiler cannot see.

    XLA's CPU backend compiles equal kernels only once. A constant that is built into a kernel
    makes it unique, so a model of many equal leaves would compile a kernel for each (jax 0.10.2).
    It can go when kernels that differ only in their constants share their code.
    """
    return lax.platform_dependent(value, cpu=lax.optimization_barrier, default=jnp.asarray)


def compute_once_on_cpu(word: Array) -> Array:
    """Returns the uint32 `word` unchanged, but a CPU computes it in a kernel of its own.

    XLA would else copy its computation into the kernels of every leaf, which are then slow to
    compile, and a barrier does not stop that (jax 0.10.2). But it does not copy a division, and it
    cannot see that this one is by 1. This can go when a barrier is enough.
    """
    return lax.platform_dependent(word, cpu=lambda x: x // (x | 1).clip(max=1), default=jnp.asarray)


def hide_offsets(offsets: list[int]) -> list[tuple[Array, Array]]:
    """Returns two arrays for each offset, whose first elements add up to it, hidden from XLA.

    This is for the slices of a shared buffer, which fuse into the model's kernels. It has the
    purpose of `hide_constant_on_cpu`, and can go with it: without it, equal layers could not share
    a kernel, and a CPU would compile for several times as long. An array behind a barrier stays an
    argument of the kernel, where a scalar would not. Each such array costs about as much as a
    kernel launch, so the offsets are written as sums of two numbers from a small set.
    """
    choices = ([(offset - offset % 2**k, offset % 2**k) for offset in offsets] for k in range(19))
    terms = min(choices, key=lambda pairs: len(set(itertools.chain(*pairs))))
    # The second element differs from the first, or XLA would make the array a scalar again.
    arrays = {n: np.array([n, -1], np.int32) for pair in terms for n in pair}
    hidden = lax.optimization_barrier(arrays)
    return [(hidden[high], hidden[low]) for high, low in terms]


def compute_first(function: Callable[[], T], like: T, token: Array) -> tuple[T, Array]:
    """Returns `function()`, and the integer `token` in a form that is ready only afterwards.

    XLA's CPU backend gives each result a loop of its own. If two loops read an array and one of
    them overwrites it, the array is copied unless that one provably runs last, and a barrier does
    not order them (jax 0.10.2). A branch does, if XLA cannot see that it is always taken. `like`
    has the types of the result. This can go when a CPU fuses loops that have several results.
    """
    is_true = lax.optimization_barrier(np.True_)
    return lax.cond(is_true, lambda: (function(), token), lambda: (like, token + 1))


def wait_for(x: Array, scalars: list[Array]) -> Array:
    """Returns the integers `x` unchanged, but as if they were computed from these float scalars.

    A scatter overwrites its table only if everything else that reads the table provably runs
    first. Otherwise XLA copies the table, and on a CPU a barrier does not order the two
    (jax 0.10.2). The condition here is always true, which XLA cannot prove. This can go when a
    barrier is enough.
    """
    for scalar in scalars:
        x = jnp.where((scalar <= scalar) | jnp.isnan(scalar), x, 0)
    return x


def compute_once(tree: T) -> T:
    """Returns `tree` unchanged, but keeps XLA from computing it again in each kernel that uses it.

    A scatter may else compute its new rows again from the other tables, which XLA must then read
    twice, or copy before they are overwritten. On jax 0.10.2 only the extra reads were seen, on an
    H100. This can go when the rows of `make accelerators` and `benchmarks/sparse.py` do not change
    without it.
    """
    return lax.optimization_barrier(tree)


def map_in_loop(function: Callable[..., Any], *arrays: Array) -> Any:
    """Returns what `vmap(function)(*arrays)` would, but computes it in a loop."""
    return lax.map(lambda example: function(*example), arrays)


def vmap_without_batches_on_cpu(function: Callable[..., Any], *arrays: Array) -> Any:
    """Returns `vmap(function)(*arrays)`, but a CPU takes the examples one after another.

    jaxlib hands a batch of factorizations to its thread pool, and waits for it inside that pool.
    So as many batches at once as there are cores hang for ever (jax 0.10.2). This can go when
    jaxlib no longer waits there.
    """
    one_by_one = functools.partial(map_in_loop, function)
    return lax.platform_dependent(*arrays, cpu=one_by_one, default=jax.vmap(function))


# Shardings.


def block_sharding_propagation(x: Array, axis: int) -> Array:
    """Returns the floats `x` unchanged, but XLA does not carry this axis's sharding across it.

    Otherwise the sharding with which matrices are spread over the devices would reach back to a
    state that was replicated (jax 0.10.2). JAX has no function for this. So a negation, which XLA
    cancels later, is given a sharding rule in the syntax of Shardy, XLA's partitioner. This can go
    when JAX has a barrier for sharding propagation.
    """
    letters = string.ascii_lowercase[8 : 8 + x.ndim]
    sizes = ", ".join(map("{}={}".format, letters, x.shape))
    axes = f"([{', '.join(letters)}])"
    rule = f"{axes}->{axes} {{{sizes}}} blocked_propagation={{{letters[axis]}}}"
    with set_xla_metadata(**{"xla.sdy.sharding_rule": f"#sdy.op_sharding_rule<{rule}>"}):
        negated = lax.neg(x)
    return lax.neg(negated)


def shard_like(x: Array, partner: Array) -> Array:
    """Returns `x` unchanged, but makes XLA give it the sharding of `partner`, which has its type.

    On an automatic mesh, a traced array does not know its sharding, so no constraint can name it
    (jax 0.10.2). The select here is always true, and XLA removes it only after sharding
    propagation. This can go when JAX has a stable function that ties two shardings together.
    """
    return lax.select((lax.iota(jnp.int32, 2) >= 0)[0], x, partner)


def with_automatic_axes(function: Callable[..., T], mesh: Any, specs: Any) -> Callable[..., T]:
    """Returns `function` as it would run on an automatic mesh, with a result of these `specs`.

    On an explicit mesh, JAX refuses an operation whose result could be sharded in several ways,
    such as a gather or a product over a sharded axis (jax 0.7.0 to 0.12.2). Rules know nothing of
    shardings, so XLA must choose. Whatever is traced must be an argument of `function`, since what
    it closes over keeps the explicit mesh in its type. This is by design, so it will stay.
    """
    shardings = jax.tree.map(functools.partial(jax.NamedSharding, mesh), specs)
    # The mesh may be abstract, and then only `jit` finds its devices.
    return jax.jit(jax.sharding.auto_axes(function, out_sharding=shardings))


def attach_explicit_mesh(x: Array) -> Array:
    """Returns the constant `x` with the current explicit mesh in its type, if there is one.

    A `vmap` over a sharded axis cannot batch an array whose type has no mesh (jax 0.10.2). This
    can go when constants get the current mesh by themselves.
    """
    if jax.sharding.get_abstract_mesh().explicit_axes and jax.typeof(x).sharding.mesh.empty:
        return jax.sharding.reshard(x, jax.P())
    return x


def device_put_without_gathering(x: Any, sharding: Any, may_alias: bool | None = None) -> Array:
    """Returns `jax.device_put(x, sharding)`, but sends no value that every process already has.

    For a sharding over several processes, JAX all-gathers a local value to check that all
    processes agree on it. That needs a copy for each process, and fails on a NaN (jax 0.10.2).
    This can go when that check can be switched off.
    """
    is_local = not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)
    if not is_local or getattr(sharding, "is_fully_addressable", True):
        return jax.device_put(x, sharding, may_alias=may_alias)
    if jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key):
        return _map_key_data(lambda data: device_put_without_gathering(data, sharding), x)
    if jax.typeof(x).weak_type:  # Only `jit` keeps a weak type, and it compares nothing either.
        return jax.jit(lambda x: x, out_shardings=sharding)(x)
    return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)


# JAX's transformations and types.


@jax.custom_batching.custom_vmap
def unbatch_predicate(predicate: Array) -> tuple[Array, Array]:
    """Returns whether the predicate holds anywhere in a `vmap`, and if so, whether it does here.

    Outside `vmap` these are the predicate itself, and True. Loops and branches go by the first,
    and select their result by the second. With a batched predicate, `checkify` refuses a loop, and
    an explicit mesh refuses a branch (jax 0.10.2). Even when they no longer do, this saves the
    work at the steps where no example needs it.
    """
    # Inside `shard_map`, the second result must have the type that it has under `vmap`.
    return predicate, mark_varying(jnp.array(True), varying_axes(predicate))


@unbatch_predicate.def_vmap
def _unbatch_predicate_vmap(size: int, is_batched: Any, predicates: Array) -> Any:
    """Reduces a batch of predicates to one that is unbatched, and passes the batch on beside it."""
    return (unbatch_predicate(predicates.any())[0], predicates), (False, True)


def without_closure(trace: Any) -> Any:
    """Returns the jaxpr from `make_jaxpr`, without the values that its function closed over.

    In jax 0.12 the jaxpr holds them itself, so a rule that keeps it would leak their tracers. This
    can go when JAX has a public function that turns them into arguments.
    """
    return trace.jaxpr.replace(constvars=trace.jaxpr.constvars)


def jvp_of_some(function: Callable[..., Any], values: Any, tangents: Any) -> Any:
    """Returns `jax.jvp` of `function(*values)`, for flat tangents of which some are symbolic zeros.

    Their values stay constants, since a tangent of 0 times an infinite derivative would be NaN.
    This can go when `jax.jvp` takes symbolic zeros.
    """
    nonzero = {n: t for n, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def run(perturbed: dict[int, Array]) -> Any:
        return function(*(perturbed.get(n, x) for n, x in enumerate(values)))

    return jax.jvp(run, [{n: values[n] for n in nonzero}], [nonzero])


def depends_on(function: Callable[..., Any], *args: Any) -> bool:
    """Returns whether any result of `function` is computed from these arguments, by tracing it.

    JAX has no public function for this. But `vmap` refuses `out_axes=None` for a result that
    depends on what it maps, and only the text of its error tells that refusal from others
    (jax 0.7.0 to 0.12.2). This can go when JAX makes its elimination of dead code public.
    """
    batch = jax.tree.map(lambda x: jnp.asarray(x)[None], args)
    try:
        jax.eval_shape(jax.vmap(function, out_axes=None), *batch)
    except ValueError as error:
        if "out_axes" not in str(error):
            raise
        return True
    return False


def _map_key_data(function: Callable[[Array], Array], key: Array) -> Array:
    """Returns a PRNG key of the same generator, whose data is `function` of this key's data."""
    data = function(jax.random.key_data(key))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def copy_key(key: Array) -> Array:
    """Returns a copy of a PRNG key, in a buffer of its own.

    `key.copy()` fails an assertion if a trace closes over the key (jax 0.10.2). This can go when
    that is fixed.
    """
    return _map_key_data(jnp.copy, key)


def varying_axes(x: Any) -> frozenset[Any]:
    """Returns the `shard_map` axes along which an array, or an array of this type, may differ.

    JAX 0.10 renamed the attribute, so the old name can go when minopt requires that version.
    """
    array_type: Any = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    if hasattr(array_type, "manual_axis_type"):
        return frozenset(array_type.manual_axis_type.varying)
    return frozenset(array_type.vma)


def mark_varying(x: Any, axes: frozenset[Any]) -> Any:
    """Returns `x` with a type that lets it differ along these `shard_map` axes too.

    JAX 0.7 calls the function `pvary`, which can go when minopt requires a JAX that has `pcast`.
    """
    if not (missing := tuple(axes - varying_axes(x))):
        return x
    functions: Any = lax
    if hasattr(functions, "pcast"):
        return functions.pcast(x, missing, to="varying")
    return functions.pvary(x, missing)
