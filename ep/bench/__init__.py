"""What `ep bench`, `ep scale` and `ep gemm` measure. Each gives a report that is fit for JSON."""
