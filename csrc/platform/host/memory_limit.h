// A container or a Slurm job that passes its memory limit gets no error: a process is killed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

namespace ep::platform {

struct CgroupFiles {
  const char* root;
  const char* limit;
  const char* usage;
  const char* prefix;  // of the names in memory.stat that include the cgroups below
};

inline bool fits_in_cgroup(const std::filesystem::path& folder, const CgroupFiles& files,
                           uint64_t bytes) {
  uint64_t limit = 0, usage = 0;
  if (!(std::ifstream(folder / files.limit) >> limit)) return true;  // "max", or no such file
  std::ifstream(folder / files.usage) >> usage;
  if (usage + bytes <= limit) return true;
  // The kernel drops cached files to make room.
  std::ifstream statistics(folder / "memory.stat");
  const std::string prefix = files.prefix;
  uint64_t cached = 0, value = 0;
  for (std::string name; statistics >> name >> value;) {
    if (name == prefix + "active_file" || name == prefix + "inactive_file") cached += value;
  }
  return usage + bytes <= limit + cached;
}

// Whether this process's cgroup, and all above it, have room for that many more bytes.
inline bool fits_in_cgroups(uint64_t bytes) {
  constexpr CgroupFiles kVersion1{"/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                  "memory.usage_in_bytes", "total_"};
  constexpr CgroupFiles kVersion2{"/sys/fs/cgroup", "memory.max", "memory.current", ""};
  std::ifstream lines("/proc/self/cgroup");
  for (std::string number, controllers, place; std::getline(lines, number, ':') &&
                                               std::getline(lines, controllers, ':') &&
                                               std::getline(lines, place);) {
    if (!controllers.empty() && controllers != "memory") continue;
    const CgroupFiles& files = controllers.empty() ? kVersion2 : kVersion1;
    for (auto path = std::filesystem::path(place).relative_path();; path = path.parent_path()) {
      if (!fits_in_cgroup(files.root / path, files, bytes)) return false;
      if (path.empty()) break;
    }
  }
  return true;
}

}  // namespace ep::platform
