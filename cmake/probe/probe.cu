// What the kernels need of a CUDA toolkit. It includes none of them, so that an error in their
// code stops the build rather than being taken for a broken toolkit.
#include <cooperative_groups.h>
#include <cuda_bf16.h>

__global__ void probe(unsigned* lanes) {
  *lanes = __match_any_sync(~0u, *lanes);
  cooperative_groups::this_grid().sync();
}
