"""`ep gemm`."""
