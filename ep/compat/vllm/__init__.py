"""Runs the routed experts of vLLM's MoE layers on ep. `layers` and `workers` import vLLM."""
