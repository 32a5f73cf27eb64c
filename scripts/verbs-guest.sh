#!/bin/busybox sh
# The first and only process of the machine that check-verbs.sh emulates.
/bin/busybox --install -s /bin
export PATH=/bin:/tests LD_LIBRARY_PATH=/tests
trap 'poweroff -f' EXIT
set -e

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do insmod "$module"; done

# An address set aside for documentation, on a link that leads nowhere.
export EP_TEST_ADDRESS=198.51.100.1 EP_TEST_PROVIDER='verbs;ofi_rxm'
echo "127.0.0.1 localhost" >/etc/hosts # the verbs provider looks it up
ip link set lo up
ip address add $EP_TEST_ADDRESS/24 dev dummy0
ip link set dummy0 up
rdma link add rxe0 type rxe netdev dummy0
rdma link show

# rxm sizes its queues by this, and its default is more than soft-RoCE allows.
export FI_UNIVERSE_SIZE=16
ulimit -l unlimited
transport_test
exchange_test two_nodes_of_two_over_network two_nics_a_rank_over_network uneven_nodes_over_network
echo "all passed over verbs"
