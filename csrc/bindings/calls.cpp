// Gives Python the collective calls.
#include "bindings/calls.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

namespace ep::bindings {
namespace {

// As Python passes it.
using RouteParts = std::tuple<nb::handle, nb::handle, nb::handle, std::string_view, bool>;

}  // namespace

void bind_calls(nb::module_& module) {
  using nb::arg;
  nb::class_<Layer>(module, "Layer")
      .def(nb::init<nb::object, int, const LayerConfig&, int, int, bool, int, int, nb::handle,
                    nb::handle>(),
           arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg("fp8_dtype").none())
      .def_rw("budget", &Layer::budget)
      .def_rw("split_above", &Layer::split_above)
      .def("has_second_half", &Layer::has_second_half)
      .def("reserve",
           [](Layer& self, uintptr_t pointer, Address address, int64_t metadata, int64_t staging,
              int copies, bool is_rationed, int64_t posted) {
             self.reservation = {{reinterpret_cast<char*>(pointer), address},
                                 metadata,
                                 staging,
                                 copies,
                                 is_rationed,
                                 posted};
           })
      .def_prop_ro("replicas_at", &Layer::replicas_at)
      .def_prop_ro("table_words", &Layer::table_words)
      .def("plan_words", &Layer::plan_words)
      .def("dispatch", &Layer::dispatch, arg("x").none(), arg("ids").none(), arg("weights").none(),
           arg("scales").none(), arg("layout"), arg("align"), arg("static"),
           arg("max_tokens").none(), arg("capacity").none(), arg("fp8"), arg("half") = nb::none(),
           arg("table") = nb::none(), arg("signature") = 0, arg("with_copies") = false)
      .def(
          "redispatch",
          [](Layer& self, const RouteParts& route, nb::handle x, nb::handle scales, uint32_t fp8,
             nb::handle weights, nb::handle partners, int signature) {
            return self.redispatch(std::make_from_tuple<Route>(route), x, scales, fp8, weights,
                                   partners, signature);
          },
          arg("route"), arg("x").none(), arg("scales") = nb::none(), arg("fp8") = 0,
          arg("weights") = nb::none(), arg("partners") = nb::none(), arg("signature") = 0)
      .def(
          "combine",
          [](Layer& self, const RouteParts& route, nb::handle y, nb::handle weights,
             nb::handle bias, nb::handle values, nb::handle out, bool ends_overlap, bool packs_sums,
             nb::handle by_source) {
            return self.combine(std::make_from_tuple<Route>(route), y, weights, bias, values, out,
                                ends_overlap, packs_sums, by_source);
          },
          arg("route"), arg("y").none(), arg("weights") = nb::none(), arg("bias") = nb::none(),
          arg("values") = nb::none(), arg("out") = nb::none(), arg("ends_overlap") = false,
          arg("packs_sums") = false, arg("by_source") = nb::none())
      .def("empty", &Layer::empty)
      .def("send_refusal", &Layer::send_refusal, arg("phase"), arg("cause"), arg("static"),
           arg("plan").none());
}

}  // namespace ep::bindings
