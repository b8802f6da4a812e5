"""GPUs and TPUs that can be compiled for, but not run on, by name."""

import jax

from hybridserve.tools.plan import deviceless
from hybridserve.tools.plan.chips import CHIPS

BACKEND_OF = {name: CHIPS[name].platform for name in ("h100", "v5e", "v6e", "tpu7x")}


def devices(name, count):
    return deviceless.devices(CHIPS[name], count)


def device(name):
    return devices(name, 1)[0]


def placed_on(name, tree):
    """The shapes of `tree`, as arguments that make `lower` compile for that device."""
    sharding = jax.sharding.make_single_device_sharding(device(name))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
