"""The parts of `ep.gemm.plans`."""
