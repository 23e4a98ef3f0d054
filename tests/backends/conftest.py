from ops.conftest import backend, backends, cpu, isa, seeded_torch  # noqa: F401
