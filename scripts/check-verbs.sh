#!/usr/bin/env bash
# Runs the transport's tests, and a dispatch and combine, over real verbs. Needs no NIC: Debian's
# kernel has soft-RoCE, and runs here in an emulated machine that has no network.
#
# Usage: check-verbs.sh FOLDER, a build folder in which the native tests have been made
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
PATH=$PATH:/usr/sbin:/sbin

readonly PROGRAMS=$1/native
readonly GUEST=$PWD/build/toolchains/verbs
readonly ROOT=$PWD/build/check-verbs/root
readonly LOG=build/check-verbs/console.txt
readonly LIBRARIES=/usr/lib/x86_64-linux-gnu
readonly MODULES=(crc32_generic dummy ib_uverbs rdma_ucm rdma_rxe)
readonly LIMIT_SECONDS=900

# The packages are only unpacked, so this machine's own kernel and boot loader are left alone.
fetch_guest() {
  local state=$GUEST.apt kernel
  rm -rf "$state" "$GUEST"
  mkdir -p "$state/lists/partial" "$state/guest/modules"
  # Lists of its own are fresh, and mirrors keep only the newest kernels.
  local options=(-o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state"
    -o Acquire::Languages=none -o Acquire::Retries=3 -o "APT::Sandbox::User=$(id -un)")
  apt-get "${options[@]}" -qq update || true
  kernel=$(apt-cache "${options[@]}" depends linux-image-amd64 |
    awk '$1 == "Depends:" && $2 ~ /^linux-image-/ { print $2 }')
  [[ $kernel ]] || fail "apt's sources have no linux-image-amd64"
  (cd "$state" && apt-get "${options[@]}" -qq download "$kernel" busybox-static)
  for package in "$state"/*.deb; do dpkg-deb -x "$package" "$state/root"; done

  local release=${kernel#linux-image-} base=$state/root number=10 file
  [[ -d $base/lib/modules ]] || base=$base/usr
  depmod -b "$base" "$release" 2>/dev/null
  # Numbered in the order in which they must be loaded.
  for file in $(modprobe -d "$base" -S "$release" --show-depends --all "${MODULES[@]}" |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
    cp "$file" "$state/guest/modules/$((number++))-${file##*/}"
  done
  cp "$state/root/boot/vmlinuz-$release" "$state/guest/kernel"
  cp "$(find "$state/root" -path '*/bin/busybox')" "$state/guest/busybox"
  mv "$state/guest" "$GUEST"
  rm -rf "$state"
}

# Each goes to the same path in the guest, with the libraries that it links to.
copy_to_guest() {
  { printf '%s\n' "$@" && ldd "$@" | grep -o '\s/\S*' | tr -d ' \t'; } | sort -u |
    xargs cp --parents --dereference --target-directory "$ROOT"
}

pack_guest() {
  rm -rf "$ROOT"
  mkdir -p "$ROOT"/{bin,dev,proc,sys,tests,etc/libibverbs.d}
  cp "$GUEST/busybox" "$ROOT/bin"
  cp -r "$GUEST/modules" "$ROOT"
  cp scripts/verbs-guest.sh "$ROOT/init"
  cp /etc/libibverbs.d/rxe.driver "$ROOT/etc/libibverbs.d"
  cp "$PROGRAMS"/{transport,exchange}_test "$PROGRAMS/../libep_host.so" "$(command -v rdma)" \
    "$ROOT/tests"
  copy_to_guest "$(command -v rdma)" $LIBRARIES/{libfabric.so.1,libstdc++.so.6} \
    $LIBRARIES/libibverbs/librxe-*.so
  (cd "$ROOT" && find . | "$GUEST/busybox" cpio -o -H newc >../initramfs 2>/dev/null)
}

grep -qx ID=debian /etc/os-release && [[ $(uname -m) == x86_64 ]] ||
  fail "this check needs Debian on x86-64"
[[ -x $PROGRAMS/transport_test ]] || fail "this build has no transport: $(cat "$1/backends.txt")"
apt_install qemu-system-x86 kmod iproute2 ibverbs-providers libfabric1
[[ -d $GUEST ]] || fetch_guest
pack_guest

timeout --foreground $LIMIT_SECONDS qemu-system-x86_64 -accel tcg -nic none -m 3G -smp 2 \
  -nodefaults -display none -serial stdio -no-reboot \
  -kernel "$GUEST/kernel" -initrd "$ROOT/../initramfs" \
  -append 'console=ttyS0 loglevel=1 panic=-1 mitigations=off' </dev/null | tee $LOG ||
  fail "the emulated machine failed, or took more than $LIMIT_SECONDS s"
grep -q '^all passed over verbs' $LOG || fail "a test failed; see above, or $LOG"
echo "check-verbs: the transport, dispatch and combine pass over verbs (soft-RoCE)"
