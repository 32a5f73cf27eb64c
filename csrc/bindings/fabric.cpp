#include "transport/fabric.h"

#include "bindings/common.h"

namespace ep::bindings {

void bind_fabric(nb::module_& module) {
  module.attr("PROBE_BYTES") = kProbeBytes;
  nb::class_<Offer>(module, "Offer")
      .def(nb::init<std::string, std::string, std::string>(), nb::arg("provider"),
           nb::arg("domain"), nb::arg("address"))
      .def_ro("provider", &Offer::provider)
      .def_ro("domain", &Offer::domain)
      .def_ro("address", &Offer::address);
  nb::class_<Interface>(module, "Interface")
      .def_ro("name", &Interface::name)
      .def_ro("address", &Interface::address);
  nb::class_<Proxy>(module, "Proxy")
      .def("address", &Proxy::address)
      .def("connect", &Proxy::connect, WithoutGil())
      .def("problem", &Proxy::problem)
      .def("forget", &Proxy::forget)
      .def("settle", &Proxy::settle, WithoutGil())
      .def("close", &Proxy::close, WithoutGil());
  nb::class_<Fabric>(module, "Fabric")
      .def("version", &Fabric::version, WithoutGil())
      .def("providers", &Fabric::providers, WithoutGil())
      .def("offers", &Fabric::offers, WithoutGil())
      .def("interfaces", &Fabric::interfaces)
      .def("probe", &Fabric::probe, nb::arg("offer"), nb::arg("seconds"),
           nb::arg("buffers").none() = nb::none(), WithoutGil())
      .def("create_proxy", &Fabric::create_proxy, WithoutGil());
  module.def(
      "load_fabric",
      [](const std::string& path) {
        return load_function<decltype(ep_fabric)>(path, "ep_fabric")();
      },
      nb::rv_policy::reference);
}

}  // namespace ep::bindings
