// Helpers for the binding files.
#pragma once

#include <dlfcn.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace ep::bindings {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_calls(nb::module_&);
void bind_communicator(nb::module_&);
void bind_backend(nb::module_&);
void bind_code_object(nb::module_&);
void bind_dispatch_layout(nb::module_&);
void bind_fabric(nb::module_&);
void bind_fp8_casts(nb::module_&);
void bind_gemm(nb::module_&);
void bind_replicas(nb::module_&);
void bind_router(nb::module_&);
void bind_transfer(nb::module_&);
void bind_wgmma(nb::module_&);

inline std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// The library is never unloaded: tensors and plans may outlive any owner.
template <class Function>
Function* load_function(const std::string& path, const char* name) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr) throw std::runtime_error(dlerror());
  return reinterpret_cast<Function*>(symbol);
}

}  // namespace ep::bindings
