"""Interprets a kernel inside a model's step, one simulated device at a time.

JAX's interpreters keep one set of clocks and barriers for all devices. Side by side, devices report races
that are not there, and wait for each other while a collective waits for them. Our kernels never touch
another device, so each can run as if it were alone. That also hides the interpreters' ordered effects, which
JAX cannot lower in a program that reads pinned host memory.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_turn = threading.Lock()


def one_device_at_a_time(run: Callable[..., Any], reference: Callable[..., Any]) -> Callable[..., Any]:
    """`reference` is only traced, for the shapes of the results."""

    def on_host(*arguments: Any) -> Any:
        with _turn, jax.set_mesh(None):
            return jax.device_get(run(*jax.tree.map(np.asarray, arguments)))

    @functools.wraps(run)
    def anywhere(*arguments: Any) -> Any:
        return jax.pure_callback(on_host, jax.eval_shape(reference, *arguments), *arguments)

    return anywhere
