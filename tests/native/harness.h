// Runs the cases named on the command line, or all. A failed check ends the program at once, since
// other threads may be waiting for the one that failed.
#pragma once

#include <sys/resource.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <source_location>
#include <string>
#include <thread>

namespace ep::test {

inline std::map<std::string, void (*)()>& cases() {
  static std::map<std::string, void (*)()> all;
  return all;
}

#define EP_TEST(name)                                                         \
  void name();                                                                \
  const bool name##_listed = ::ep::test::cases().emplace(#name, name).second; \
  void name()

using Place = std::source_location;

[[noreturn]] inline void fail(const std::string& what, Place place = Place::current()) {
  std::fprintf(stderr, "%s:%u: %s\n", place.file_name(), unsigned(place.line()), what.c_str());
  std::_Exit(1);
}

#define EP_CHECK(...) ((__VA_ARGS__) ? void() : ::ep::test::fail("failed: " #__VA_ARGS__))

inline void check_contains(const std::string& text, const std::string& part,
                           Place place = Place::current()) {
  if (text.find(part) == std::string::npos) fail("'" + part + "' is not in '" + text + "'", place);
}

template <class Action>
std::string error_of(Action action, Place place = Place::current()) {
  try {
    action();
  } catch (const std::exception& error) {
    return error.what();
  }
  fail("nothing was thrown", place);
}

// All ranks' descriptors are in this one process.
inline void allow_many_files() {
  rlimit files;
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

// The limit only turns a hang into a failure. It suits an emulated machine too.
template <class Condition>
void wait_until(Condition condition, Place place = Place::current()) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) fail("waited in vain", place);
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace ep::test
