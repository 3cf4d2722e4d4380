"""Runs another platform's side of every `lax.platform_dependent` on the CPU."""

import contextlib
from unittest import mock

import jax
from jax import lax


@contextlib.contextmanager
def pretending(platform):
    real = lax.platform_dependent

    def choose(*args, default, **per_platform):
        # The other side stays in the program, as it does on a real device.
        other = per_platform.get("cpu", default)
        return real(*args, cpu=per_platform.get(platform, default), default=other)

    jax.clear_caches()  # A cached trace has made its choice.
    try:
        with mock.patch.object(lax, "platform_dependent", choose):
            yield
    finally:
        jax.clear_caches()
