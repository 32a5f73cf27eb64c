// An Lt library that checks its descriptors, and multiplies column-major matrices on the CPU.
#include <algorithm>
#include <bit>
#include <optional>

#include "state.h"

namespace fake {

#ifdef EP_PLATFORM_CUDA
constexpr bool kCuda = true;
#else
constexpr bool kCuda = false;
#endif
constexpr int32_t kMagic = 0x4c74;
constexpr size_t kWorkspace = 4096;
constexpr FakeStatus kInvalid = BLAS_CONSTANT(STATUS_INVALID_VALUE);
constexpr FakeStatus kUnsupported = BLAS_CONSTANT(STATUS_NOT_SUPPORTED);

struct Library {
  std::optional<Stream*> stream;
};

struct Operation {
  bool transposes_a = false, transposes_b = false;
  bool adds_bias = false;
  const char* bias = nullptr;
  int64_t bias_stride = 0;
};

struct Layout {
  FakeType type;
  int64_t rows, columns, leading;
  int32_t batch = 1;
  int64_t batch_stride = 0;

  int64_t size() const { return type == REAL(32F) ? 4 : 2; }
  int64_t at(int64_t matrix, int64_t row, int64_t column, bool transposed = false) const {
    if (transposed) std::swap(row, column);
    return (matrix * batch_stride + column * leading + row) * size();
  }
  bool is_aligned(const void* data, int64_t bytes) const {
    return (reinterpret_cast<intptr_t>(data) | (leading | batch_stride) * size()) % bytes == 0;
  }
};

struct Preference {
  uint32_t alignments[4] = {256, 256, 256, 256};
  uint32_t reductions = 7;
  uint64_t workspace = 0;
};

template <class T>
FakeStatus assign(T& field, const void* value, size_t bytes) {
  if (!require(bytes == sizeof(T), "an attribute has its documented size")) return kInvalid;
  std::memcpy(&field, value, bytes);
  return {};
}

template <class T>
FakeStatus choose(bool& field, T no, T yes, const void* value, size_t bytes) {
  T chosen{};
  if (assign(chosen, value, bytes) != FakeStatus{}) return kInvalid;
  field = chosen == yes;
  return require(field || chosen == no, "an attribute has a known value") ? FakeStatus{} : kInvalid;
}

FakeStatus unknown_attribute() { return require(false, "an attribute is known"), kInvalid; }

float load(const void* data, int64_t offset, FakeType type) {
  const char* at = static_cast<const char*>(data) + offset;
  if (type == REAL(32F)) return *reinterpret_cast<const float*>(at);
  if (type == REAL(16F)) return *reinterpret_cast<const _Float16*>(at);
  return std::bit_cast<float>(uint32_t{*reinterpret_cast<const uint16_t*>(at)} << 16);
}

void store(void* data, int64_t offset, FakeType type, float value) {
  char* at = static_cast<char*>(data) + offset;
  const auto bits = std::bit_cast<uint32_t>(value);
  if (type == REAL(32F)) {
    *reinterpret_cast<float*>(at) = value;
  } else if (type == REAL(16F)) {
    *reinterpret_cast<_Float16*>(at) = _Float16(value);
  } else {
    *reinterpret_cast<uint16_t*>(at) = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

struct Problem {
  const Operation& operation;
  const Layout &a, &b, &c, &d;

  int64_t terms() const { return operation.transposes_a ? a.rows : a.columns; }

  bool is_valid() const {
    const bool flips_a = operation.transposes_a, flips_b = operation.transposes_b;
    return require((flips_a ? a.columns : a.rows) == d.rows &&
                       (flips_b ? b.rows : b.columns) == d.columns &&
                       (flips_b ? b.columns : b.rows) == terms() && c.rows == d.rows &&
                       c.columns == d.columns,
                   "the matrices' sizes agree") &&
           require(a.type == d.type && b.type == d.type && c.type == d.type, "the types agree") &&
           require(a.batch == d.batch && b.batch == d.batch && c.batch == d.batch,
                   "the batch counts agree") &&
           require(d.batch == 1 || d.batch_stride >= (d.columns - 1) * d.leading + d.rows,
                   "a batch's results do not overlap") &&
           require(operation.adds_bias == (operation.bias != nullptr), "a bias is used");
  }

  FakeStatus check(const Algorithm& algorithm) const {
    if (!is_valid() || algorithm.magic != kMagic || uint32_t(algorithm.number) > 30)
      return kInvalid;
    const int64_t rows = operation.transposes_b ? terms() : d.columns;
    if (controls.even_only >> algorithm.number & 1 && rows % 2) return kUnsupported;
    return algorithm.split_k > terms() ? kUnsupported : FakeStatus{};
  }
};

}  // namespace fake

using namespace fake;

FakeStatus LT(Create)(Library** library) {
  ENTER("Create", FakeStatus);
  require(!controls.capturing, "no handle is made during a capture");
  *library = new Library;
  null_stream_busy = !kCuda;
  return {};
}

FakeStatus LT(Destroy)(Library* library) {
  delete library;
  return {};
}

FakeStatus LT(MatmulDescCreate)(Operation** operation, FakeCompute compute, FakeType scale) {
  ENTER("MatmulDescCreate", FakeStatus);
  require(compute == BLAS_CONSTANT(COMPUTE_32F), "sums are f32");
  require(scale == REAL(32F), "f32 sums have f32 scales");
  create(operation);
  return {};
}

FakeStatus LT(MatrixLayoutCreate)(Layout** layout, FakeType type, uint64_t rows, uint64_t columns,
                                  int64_t leading) {
  ENTER("MatrixLayoutCreate", FakeStatus);
  require(rows > 0 && columns > 0, "no matrix is empty");
  require(leading >= int64_t(rows), "columns do not overlap");
  create(layout, {type, int64_t(rows), int64_t(columns), leading});
  return {};
}

FakeStatus LT(MatmulPreferenceCreate)(Preference** preference) {
  ENTER("MatmulPreferenceCreate", FakeStatus);
  create(preference);
  return {};
}

FakeStatus LT(MatmulDescDestroy)(Operation* operation) { return destroy(operation), FakeStatus{}; }
FakeStatus LT(MatrixLayoutDestroy)(Layout* layout) { return destroy(layout), FakeStatus{}; }
FakeStatus LT(MatmulPreferenceDestroy)(Preference* preference) {
  return destroy(preference), FakeStatus{};
}

FakeStatus LT(MatmulDescSetAttribute)(Operation* operation, FakeOperationAttribute attribute,
                                      const void* value, size_t bytes) {
  ENTER("MatmulDescSetAttribute", FakeStatus);
  constexpr int32_t kPlain = BLAS_CONSTANT(OP_N), kTransposed = BLAS_CONSTANT(OP_T);
  switch (attribute) {
    case LT_CONSTANT(MATMUL_DESC_TRANSA):
      return choose(operation->transposes_a, kPlain, kTransposed, value, bytes);
    case LT_CONSTANT(MATMUL_DESC_TRANSB):
      return choose(operation->transposes_b, kPlain, kTransposed, value, bytes);
    case LT_CONSTANT(MATMUL_DESC_EPILOGUE):
      return choose<uint32_t>(operation->adds_bias, LT_CONSTANT(EPILOGUE_DEFAULT),
                              LT_CONSTANT(EPILOGUE_BIAS), value, bytes);
    case LT_CONSTANT(MATMUL_DESC_BIAS_POINTER):
      return assign(operation->bias, value, bytes);
    default:
      return kCuda ? assign(operation->bias_stride, value, bytes) : unknown_attribute();
  }
}

FakeStatus LT(MatrixLayoutSetAttribute)(Layout* layout, FakeLayoutAttribute attribute,
                                        const void* value, size_t bytes) {
  ENTER("MatrixLayoutSetAttribute", FakeStatus);
  switch (attribute) {
    case LT_CONSTANT(MATRIX_LAYOUT_BATCH_COUNT):
      return assign(layout->batch, value, bytes);
    case LT_CONSTANT(MATRIX_LAYOUT_STRIDED_BATCH_OFFSET):
      return assign(layout->batch_stride, value, bytes);
    default:
      return unknown_attribute();
  }
}

FakeStatus LT(MatmulPreferenceSetAttribute)(Preference* preference,
                                            FakePreferenceAttribute attribute, const void* value,
                                            size_t bytes) {
  ENTER("MatmulPreferenceSetAttribute", FakeStatus);
  if (attribute == LT_CONSTANT(MATMUL_PREF_MAX_WORKSPACE_BYTES)) {
    return assign(preference->workspace, value, bytes);
  }
  if (!kCuda) return unknown_attribute();
  return assign(attribute < 4 ? preference->alignments[attribute] : preference->reductions, value,
                bytes);
}

FakeStatus LT(MatmulAlgoGetHeuristic)(Library*, Operation* operation, Layout* a, Layout* b,
                                      Layout* c, Layout* d, Preference* preference, int wanted,
                                      FakeOffer* offers, int* found) {
  ENTER("MatmulAlgoGetHeuristic", FakeStatus);
  require(!controls.capturing, "no query during a capture");
  require(!kCuda || preference->reductions == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
          "sums stay f32");
  require(preference->workspace >= kWorkspace, "a workspace is offered");
  const Problem problem{*operation, *a, *b, *c, *d};
  const int32_t alignment = kCuda ? std::ranges::max(preference->alignments) : 1;
  const int known = d->batch == 1 || controls.batches ? controls.offers : 0;
  *found = 0;
  for (int32_t number = 0; number < known && *found < wanted; ++number) {
    const Algorithm algorithm{kMagic, number, alignment, 1, 0};
    if (!problem.check(algorithm)) offers[(*found)++] = {algorithm, kWorkspace, {}};
  }
  return {};
}

FakeStatus LT(Matmul)(Library* library, Operation* operation, const void* alpha, const void* a_data,
                      Layout* a, const void* b_data, Layout* b, const void* beta, const void*,
                      Layout* c, void* d_data, Layout* d, const Algorithm* algorithm,
                      void* workspace, size_t workspace_bytes, Stream* stream) {
  ENTER("Matmul", FakeStatus);
  const Problem problem{*operation, *a, *b, *c, *d};
  if (!require(algorithm != nullptr, "an algorithm is given") ||
      !require(!problem.check(*algorithm), "the algorithm is valid for the problem") ||
      !require(workspace && workspace_bytes >= kWorkspace, "there is a workspace")) {
    return kInvalid;
  }
  if (controls.turns_down >> algorithm->number & 1) return kUnsupported;
  const int32_t bytes = algorithm->alignment;
  require(a->is_aligned(a_data, bytes) && b->is_aligned(b_data, bytes) &&
              d->is_aligned(d_data, bytes) &&
              reinterpret_cast<intptr_t>(operation->bias) % bytes == 0,
          "the operands are aligned as was promised");
  require(algorithm->split_k == 1 || algorithm->reduction == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
          "split sums stay f32");
  require(kCuda || library->stream.value_or(stream) == stream, "a handle serves one stream");
  require(!null_stream_busy || stream == nullptr, "a new handle's memory has been cleared");
  require(load(beta, 0, REAL(32F)) == 0, "the result is overwritten");
  library->stream = stream;
  std::memset(workspace, 0xff, kWorkspace);

  for (int64_t matrix = 0; matrix < d->batch; ++matrix) {
    for (int64_t column = 0; column < d->columns; ++column) {
      for (int64_t row = 0; row < d->rows; ++row) {
        float sum = 0;
        for (int64_t term = 0; term < problem.terms(); ++term) {
          sum += load(a_data, a->at(matrix, row, term, operation->transposes_a), a->type) *
                 load(b_data, b->at(matrix, term, column, operation->transposes_b), b->type);
        }
        sum *= load(alpha, 0, REAL(32F));
        const int64_t bias_at = (matrix * operation->bias_stride + row) * d->size();
        if (operation->bias != nullptr) sum += load(operation->bias, bias_at, d->type);
        store(d_data, d->at(matrix, row, column), d->type, sum);
      }
    }
  }
  fake::clock += algorithm->number == (caches_empty ? controls.fastest : 1) ? 1 : 2;
  caches_empty = false;
  ++controls.launches;
  controls.last_number = algorithm->number;
  controls.last_split_k = algorithm->split_k;
  return {};
}

#ifdef EP_PLATFORM_CUDA

size_t cublasLtGetVersion() { return 130100; }

FakeStatus cublasLtMatmulAlgoCheck(Library*, Operation* operation, Layout* a, Layout* b, Layout* c,
                                   Layout* d, const Algorithm* algorithm, FakeOffer* result) {
  ENTER("Check", FakeStatus);
  result->workspaceSize = kWorkspace;
  return Problem{*operation, *a, *b, *c, *d}.check(*algorithm);
}

FakeStatus cublasLtMatmulAlgoCapGetAttribute(const Algorithm* algorithm, FakeCapability,
                                             void* value, size_t bytes, size_t* written) {
  ENTER("MatmulAlgoCapGetAttribute", FakeStatus);
  const int32_t splits = controls.splitting >> algorithm->number & 1;
  *written = sizeof(splits);
  return assign(*static_cast<int32_t*>(value), &splits, bytes);
}

FakeStatus cublasLtMatmulAlgoConfigSetAttribute(Algorithm* algorithm, FakeConfig attribute,
                                                const void* value, size_t bytes) {
  ENTER("MatmulAlgoConfigSetAttribute", FakeStatus);
  return attribute == CUBLASLT_ALGO_CONFIG_SPLITK_NUM ? assign(algorithm->split_k, value, bytes)
                                                      : assign(algorithm->reduction, value, bytes);
}

#else

FakeStatus hipblasLtGetVersion(Library* library, int* version) {
  ENTER("GetVersion", FakeStatus);
  *version = 100100;
  return library != nullptr ? FakeStatus{} : kInvalid;
}

FakeStatus hipblaslt_ext::matmulIsAlgoSupported(Library*, Operation* operation, const void*,
                                                Layout* a, Layout* b, const void*, Layout* c,
                                                Layout* d, Algorithm& algorithm,
                                                size_t& workspace) {
  ENTER("Check", FakeStatus);
  workspace = kWorkspace;
  return Problem{*operation, *a, *b, *c, *d}.check(algorithm);
}

#endif
