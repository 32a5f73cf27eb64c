// hipBLASLt's functions as its headers declare them. Each passes its opaque handles on to the
// stand-in's overload.
#include "../library.cpp"

#include <vector>

namespace {

using Handle = hipblasLtHandle_t;
using Desc = hipblasLtMatmulDesc_t;
using Matrix = hipblasLtMatrixLayout_t;
using HipPreference = hipblasLtMatmulPreference_t;

Library* own(Handle library) { return static_cast<Library*>(library); }
Operation* own(Desc operation) { return reinterpret_cast<Operation*>(operation); }
Layout* own(Matrix layout) { return reinterpret_cast<Layout*>(layout); }
Preference* own(HipPreference preference) { return reinterpret_cast<Preference*>(preference); }

template <class Opaque>
auto place(Opaque* handle) {
  return reinterpret_cast<decltype(own(*handle))*>(handle);
}

Algorithm unpacked(const hipblasLtMatmulAlgo_t& opaque) {
  static_assert(sizeof(Algorithm) <= sizeof(opaque));
  Algorithm algorithm;
  std::memcpy(&algorithm, &opaque, sizeof(algorithm));
  return algorithm;
}

}  // namespace

FakeStatus hipblasLtCreate(Handle* library) { return hipblasLtCreate(place(library)); }
FakeStatus hipblasLtDestroy(Handle library) { return hipblasLtDestroy(own(library)); }
FakeStatus hipblasLtMatmulDescDestroy(Desc desc) { return hipblasLtMatmulDescDestroy(own(desc)); }

FakeStatus hipblasLtGetVersion(Handle library, int* version) {
  return hipblasLtGetVersion(own(library), version);
}

FakeStatus hipblasLtMatmulDescCreate(Desc* desc, FakeCompute compute, FakeType scale) {
  return hipblasLtMatmulDescCreate(place(desc), compute, scale);
}

FakeStatus hipblasLtMatmulDescSetAttribute(Desc desc, FakeOperationAttribute attribute,
                                           const void* value, size_t bytes) {
  return hipblasLtMatmulDescSetAttribute(own(desc), attribute, value, bytes);
}

FakeStatus hipblasLtMatrixLayoutCreate(Matrix* layout, FakeType type, uint64_t rows,
                                       uint64_t columns, int64_t leading) {
  return hipblasLtMatrixLayoutCreate(place(layout), type, rows, columns, leading);
}

FakeStatus hipblasLtMatrixLayoutDestroy(Matrix layout) {
  return hipblasLtMatrixLayoutDestroy(own(layout));
}

FakeStatus hipblasLtMatrixLayoutSetAttribute(Matrix layout, FakeLayoutAttribute attribute,
                                             const void* value, size_t bytes) {
  return hipblasLtMatrixLayoutSetAttribute(own(layout), attribute, value, bytes);
}

FakeStatus hipblasLtMatmulPreferenceCreate(HipPreference* preference) {
  return hipblasLtMatmulPreferenceCreate(place(preference));
}

FakeStatus hipblasLtMatmulPreferenceDestroy(HipPreference preference) {
  return hipblasLtMatmulPreferenceDestroy(own(preference));
}

FakeStatus hipblasLtMatmulPreferenceSetAttribute(HipPreference preference,
                                                 FakePreferenceAttribute attribute,
                                                 const void* value, size_t bytes) {
  return hipblasLtMatmulPreferenceSetAttribute(own(preference), attribute, value, bytes);
}

FakeStatus hipblasLtMatmulAlgoGetHeuristic(Handle library, Desc desc, Matrix a, Matrix b, Matrix c,
                                           Matrix d, HipPreference preference, int wanted,
                                           hipblasLtMatmulHeuristicResult_t* results, int* found) {
  std::vector<FakeOffer> offers(wanted);
  const FakeStatus status =
      hipblasLtMatmulAlgoGetHeuristic(own(library), own(desc), own(a), own(b), own(c), own(d),
                                      own(preference), wanted, offers.data(), found);
  for (int i = 0; status == HIPBLAS_STATUS_SUCCESS && i < *found; ++i) {
    results[i] = {};
    std::memcpy(static_cast<void*>(&results[i].algo), &offers[i].algo, sizeof(Algorithm));
    results[i].workspaceSize = offers[i].workspaceSize;
    results[i].state = offers[i].state;
  }
  return status;
}

FakeStatus hipblasLtMatmul(Handle library, Desc desc, const void* alpha, const void* a_data,
                           Matrix a, const void* b_data, Matrix b, const void* beta,
                           const void* c_data, Matrix c, void* d_data, Matrix d,
                           const hipblasLtMatmulAlgo_t* opaque, void* workspace, size_t bytes,
                           hipStream_t stream) {
  const Algorithm algorithm = unpacked(*opaque);
  return hipblasLtMatmul(own(library), own(desc), alpha, a_data, own(a), b_data, own(b), beta,
                         c_data, own(c), d_data, own(d), &algorithm, workspace, bytes, stream);
}

FakeStatus hipblaslt_ext::matmulIsAlgoSupported(Handle library, Desc desc, const void* alpha,
                                                Matrix a, Matrix b, const void* beta, Matrix c,
                                                Matrix d, hipblasLtMatmulAlgo_t& opaque,
                                                size_t& workspace) {
  Algorithm algorithm = unpacked(opaque);
  return matmulIsAlgoSupported(own(library), own(desc), alpha, own(a), own(b), beta, own(c), own(d),
                               algorithm, workspace);
}
