"""One of two processes with two devices each. Prints the value and gradient found in three ways."""

import json
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def main(address, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

    import jaxobj as jo
    from tests.scale.test_splits import BATCH, PARAMS, objective

    def step(params, batch):
        return jax.lax.pmean(jax.value_and_grad(objective("mean", axis_name="d"))(params, batch), "d")

    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    rows = NamedSharding(mesh, P("d"))
    batch = jax.tree.map(lambda x: jax.make_array_from_process_local_data(rows, np.split(x, 2)[rank]), BATCH)
    ways = [
        jax.value_and_grad(objective("mean")),
        jax.value_and_grad(jo.chunked(objective("mean"), 20)),
        jax.shard_map(step, mesh=mesh, in_specs=(P(), P("d")), out_specs=P()),
    ]
    results = [jax.jit(way, out_shardings=NamedSharding(mesh, P()))(PARAMS, batch) for way in ways]
    results = [np.hstack(jax.tree.leaves(jax.device_get(result))).tolist() for result in results]
    jax.distributed.shutdown()
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
