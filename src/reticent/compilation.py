"""Compiler options, and compiling ahead of time on a background thread."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
from jaxtyping import PyTree


def jit_with_options(function: Callable, optimize: bool = True, **jit_options: PyTree) -> jax.stages.Wrapped:
    """Apply `jax.jit` to a top-level `function`, with compiler options that suit a CPU.

    Args:
        function: The function to compile.
        optimize: False compiles in half the time, and runs at a third of the speed.
        **jit_options: Passed to `jax.jit`.
    """
    optimize &= not jax.config.values["jax_disable_most_optimizations"]
    # LLVM's level 1 gives code as fast as XLA's default, level 3, in half to two thirds of the time.
    cpu_options = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": int(optimize)}
    options = cpu_options if jax.default_backend() == "cpu" else None
    return jax.jit(function, compiler_options=options, **jit_options)


@contextlib.contextmanager
def compile_in_background(lowered: jax.stages.Lowered) -> Iterator[Future[jax.stages.Compiled]]:
    """Compile `lowered` on another thread during the context, and wait for it on exit.

    The compiler leaves cores idle for much of its time, and does not hold the interpreter's lock.
    """
    with ThreadPoolExecutor(1) as executor:
        yield executor.submit(lowered.compile)
