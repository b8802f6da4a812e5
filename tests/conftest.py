import os

# Without these, libtpu asks a cloud metadata server what machine it is on.
if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_ACCELERATOR_TYPE="v6e-8")
    os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # several test processes compile, and none holds a chip

