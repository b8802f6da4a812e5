"""Lets the layers run on a mesh with explicit axes, which is what `jax.make_mesh` gives by default."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def with_auto_axes[Result](function: Callable[..., Result], *arguments: Any, batch: Any = None) -> Result:
    """Inside `jit`: calls `function`, and leaves the shardings within it to the compiler.

    With explicit axes, every gather and reshape would have to name its own. The results are divided as
    `batch` is, if that is given, and are otherwise whole.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments))
    mesh = next((mesh for mesh in (jax.sharding.get_abstract_mesh(), *meshes) if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    spec = PartitionSpec() if batch is None else jax.typeof(batch).sharding.spec
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=NamedSharding(mesh, spec)
        )
        result: Result = automatic(*arguments)
    return result
