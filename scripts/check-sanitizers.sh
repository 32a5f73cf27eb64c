#!/usr/bin/env bash
# Runs the native stress test under ThreadSanitizer, and under AddressSanitizer with UBSan.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

cmake -S tests/native/stress -B build/sanitizers -G Ninja --log-level=WARNING
cmake --build build/sanitizers

# Older sanitizers crash at random under the wider address randomisation of newer kernels.
fixed=(setarch --addr-no-randomize)
"${fixed[@]}" true 2>/dev/null || fixed=()

for program in races bounds; do
  echo "$program:"
  "${fixed[@]}" "build/sanitizers/$program" "$@"
done
