#include "gemm/code_object.h"

#include <nanobind/stl/array.h>

#include "bindings/common.h"

namespace ep::bindings {

void bind_code_object(nb::module_& module) {
  nb::class_<LoadedKernel>(module, "LoadedKernel")
      .def_ro("max_threads", &LoadedKernel::max_threads)
      .def_ro("max_shared_bytes", &LoadedKernel::max_shared_bytes)
      .def_ro("argument_bytes", &LoadedKernel::argument_bytes);
  nb::class_<CodeObject>(module, "CodeObject")
      .def("kernel", &CodeObject::kernel, WithoutGil())
      .def("launch",
           [](CodeObject& self, const LoadedKernel& kernel, std::array<unsigned, 3> grid,
              std::array<unsigned, 3> block, unsigned shared_bytes, const nb::bytes& arguments,
              Stream stream) {
             const std::string_view packed = view_of(arguments);
             const nb::gil_scoped_release no_gil;
             self.launch(kernel, {grid, block, shared_bytes}, packed, stream);
           })
      .def("unload", &CodeObject::unload, WithoutGil());
}

}  // namespace ep::bindings
