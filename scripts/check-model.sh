#!/usr/bin/env bash
# Checks every state of the protocol's models with spin, and that each fails without any one of its
# safeguards. `spin -t -p` replays a failure from the trail in its folder.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

command -v spin >/dev/null || apt_install spin
rm -rf build/model

# Takes a name, a model, the compiler's optimisation and the model's options. Prints spin's report.
search() (
  mkdir -p "build/model/$1"
  cp "tests/model/$2" "build/model/$1"
  cd "build/model/$1"
  spin -a "${@:4}" "$2" >spin.log || fail "$(cat spin.log)"
  cc -w "$3" -DSAFETY -DNOFAIR -DMEMLIM=2000 -o pan pan.c || exit
  ./pan -n -m100000 -w22 || true
)

must_hold() {
  local report
  report=$(search "$1" "$2" -O1 "${@:3}")
  [[ $report == *"errors: 0"* && ! $report =~ "not completed"|"too small" ]] || fail "$1: $report"
  echo "$1: holds in all $(awk '/states, stored/ { print $1 }' <<<"$report") states"
}

breaks() {
  [[ $(search "$1-$2" "$1.pml" -O0 "-DOMIT=$2" "${@:3}") =~ "assertion violated"|"pan:1: invalid end state" ]]
}

check_safeguards() {
  local safeguards safeguard
  safeguards=$(sed -n '/safeguards: /,/end of safeguards/{/\*/d;s/,//g;p}' "tests/model/$1.pml")
  [[ $safeguards ]] || fail "$1.pml lists no safeguards"
  for safeguard in $safeguards; do
    local options=()
    case $safeguard in
      wait_for_send_state) options=(-DONE_LINK) ;;
      *_sums | sums_from_both) options=(-DBOTH_WAYS) ;;
      wait_of_ranks_without_y | taking_done_back) options=(-DGIVING_UP) ;;
    esac
    breaks "$1" "$safeguard" "${options[@]}" || fail "$1.pml does not fail without $safeguard"
    echo "$1: fails without $safeguard"
  done
}

(
  must_hold node node.pml
  check_safeguards node
) &
must_hold giving-up node.pml -DGIVING_UP
must_hold gateways network.pml
must_hold staging_buffers network.pml -DONE_LINK
must_hold inline-sums network.pml -DBOTH_WAYS
must_hold transfer transfer.pml
check_safeguards transfer
check_safeguards network
must_hold replicas replicas.pml
check_safeguards replicas
must_hold masks masks.pml
check_safeguards masks
wait $!
