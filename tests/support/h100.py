"""Compiles a function with XLA's H100 compiler, and runs the optimized program on the CPU.

Every rewrite of that compiler takes effect, and products are rounded as a GPU rounds them. It
shows nothing of a kernel's own rounding or order of sums, and it cannot run on a mesh.
"""

import functools
import re
from unittest import mock

import compilers
import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import _jax, xla_client

GPU, CPU = compilers.h100s()[0], jax.devices("cpu")[0]
OPTIONS = {
    # Products and sorts must stay in the program, since a CPU cannot call NVIDIA's libraries.
    "xla_gpu_gemm_rewrite_size_threshold": 2**60,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_cub_radix_sort": False,
    # The machine code is never run.
    "xla_gpu_disable_gpuasm_optimizations": True,
}
# An instruction's name, and the dtype, shape and layout of its result.
RESULT = re.compile(r"\s*(?:ROOT )?(%\S+) = (\w+)\[([\d,]*)\](?:\{([\d,]*)[^}]*\})? ")
ANNOTATIONS = re.compile(
    r", (metadata|backend_config|frontend_attributes|sharding|control-predecessors|statistics)=.*"
)


def _jacobi_eigh(matrix, symmetrize_input=True):
    """`jnp.linalg.eigh` by XLA's own Jacobi iteration, in place of a call to cuSOLVER."""
    results = matrix, jax.ShapeDtypeStruct(matrix.shape[:-1], matrix.dtype)
    vectors, values = jax.ffi.ffi_call(
        "Eigh",
        results,
        vmap_method="broadcast_all",
        custom_call_api_version=1,
        legacy_backend_config="1,1,15,1e-6",  # Lower, sorted, the most sweeps, the tolerance.
    )(matrix)
    return values, vectors


def _numbers(text):
    return [int(n) for n in (text or "").split(",") if n]


def _joined(numbers):
    return ",".join(map(str, numbers))


def _without_bitcast(line, types):
    """A bitcast reads the same memory in another shape and layout, so it needs transposes."""
    name, operand = RESULT.match(line)[1], re.search(r"bitcast\((%[^)]+)\)", line)[1]
    (_, shape, layout), (dtype, old_shape, old_layout) = types[name], types[operand]
    order, old_order = _numbers(layout)[::-1], _numbers(old_layout)[::-1]
    in_memory = _joined(_numbers(shape)[axis] for axis in order)
    old_in_memory = _joined(_numbers(old_shape)[axis] for axis in old_order)
    first, last = _joined(old_order), _joined(np.argsort(order))
    return f"""\
{name}.a = {dtype}[{old_in_memory}] transpose({operand}), dimensions={{{first}}}
{name}.b = {dtype}[{in_memory}] reshape({name}.a)
{name}.c = {dtype}[{shape}] transpose({name}.b), dimensions={{{last}}}
{line.partition(" bitcast(")[0]} bitcast-convert({name}.c)"""


def _with_short_product(line, types):
    """At the default precision, a product of float32 keeps ten bits of each operand's mantissa."""
    name, operands = RESULT.match(line)[1], re.search(r" dot\((%[^,]+), (%[^)]+)\)", line).groups()
    if "highest" in line or types[operands[0]][0] != "f32":
        return line
    roundings = [
        f"{name}.{n} = f32[{types[x][1]}] reduce-precision({x}), exponent_bits=8, mantissa_bits=10"
        for n, x in enumerate(operands)
    ]
    return "\n".join([*roundings, re.sub(r" dot\([^)]*\)", f" dot({name}.0, {name}.1)", line)])


def _for_the_cpu(hlo):
    """The same arithmetic, with a call for each fusion, and with no layouts."""
    lines, types = ["HloModule portable"], {}
    for line in hlo[re.search(r"^(%|ENTRY)", hlo, re.MULTILINE).start() :].splitlines():
        if library := re.search(r'custom_call_target="([^"]+)', line):
            raise NotImplementedError(f"a CPU cannot run {library[1]}")
        line = ANNOTATIONS.sub("", line)
        if result := RESULT.match(line):
            types[result[1]] = result.groups()[1:]
        if " bitcast(" in line:
            line = _without_bitcast(line, types)
        elif " dot(" in line:
            line = _with_short_product(line, types)
        line = re.sub(r" fusion\((.*)\), kind=\w+, calls=", r" call(\1), to_apply=", line)
        lines.append(re.sub(r"\]\{[^}]*\}", "]", line))
    return "\n".join(lines)


def jit(function):
    """As `jax.jit(function)`, for arguments that are trees of arrays."""

    @functools.cache
    def compiled(structure, types):
        on_gpu = jax.sharding.SingleDeviceSharding(GPU)
        arguments = structure.unflatten(jax.ShapeDtypeStruct(*t, sharding=on_gpu) for t in types)
        jax.clear_caches()  # A trace that is cached would still hold the usual `eigh`.
        with mock.patch.object(jnp.linalg, "eigh", _jacobi_eigh):
            program = jax.jit(function, keep_unused=True).lower(*arguments).compile(OPTIONS)
        jax.clear_caches()
        printing = xla_client.hlo.HloPrintOptions()
        printing.print_large_constants = True  # They would else be read back as other numbers.
        [optimized] = program.runtime_executable().hlo_modules()
        module = xla_client.hlo.hlo_module_from_text(_for_the_cpu(optimized.to_string(printing)))
        computation = xla_client.XlaComputation(module.as_serialized_hlo_module_proto())
        mlir = _jax.mlir.xla_computation_to_mlir_module(computation)
        return CPU.client.compile_and_load(mlir, [CPU]), program.out_tree

    def run(*arguments):
        leaves, structure = jax.tree.flatten(jax.device_put(arguments, CPU))
        executable, results = compiled(structure, tuple((x.shape, x.dtype) for x in leaves))
        return results.unflatten(executable.execute(leaves))

    return run
