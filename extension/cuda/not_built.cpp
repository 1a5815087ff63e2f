// Takes the place of runtime.cu where there is no nvcc.
#include "cuda/runtime.h"

namespace nbdist {

bool built_with_cuda() { return false; }

std::shared_ptr<Runtime> cuda_runtime(int) {
  throw std::runtime_error("nbdist was installed without nvcc");
}

}  // namespace nbdist
