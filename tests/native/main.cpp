#include <vector>

#include "harness.h"

int main(int count, char** arguments) {
  using namespace ep::test;
  std::vector<std::string> names(arguments + 1, arguments + count);
  if (names.empty()) {
    for (const auto& [name, run] : cases()) names.push_back(name);
  }
  for (const std::string& name : names) {
    if (!cases().contains(name)) fail("there is no case " + name);
    try {
      cases()[name]();
    } catch (const std::exception& error) {
      fail(name + " threw: " + error.what());
    }
    std::printf("passed: %s\n", name.c_str());
    std::fflush(stdout);
  }
}
