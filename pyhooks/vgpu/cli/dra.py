"""Offer this node's GPUs to Kubernetes' ResourceClaims, as slices of any size.

Run it as root on each node; the Helm chart does. It needs Kubernetes 1.34 or later, with the feature gate
DRAConsumableCapacity, and a container runtime that has CDI switched on.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from vgpu.cli import kubelet_driver
from vgpu.host import open_host
from vgpu.kubernetes.elastic import read_bounds
from vgpu.kubernetes.pods import own_node_name

EXAMPLES = """
  vgpu dra --kubeconfig /etc/vgpu/kubeconfig
  vgpu dra --kubelet-dir /var/snap/microk8s/common/var/lib/kubelet
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kubelet_driver.add_arguments(parser)
    parser.add_argument(
        "--kubelet-dir",
        metavar="DIR",
        type=Path,
        default=Path("/var/lib/kubelet"),
        help="the kubelet's root folder, which has plugins_registry (default: %(default)s)",
    )
    parser.add_argument(
        "--cdi-dir",
        metavar="DIR",
        type=Path,
        default=Path("/var/run/cdi"),
        help="where the container runtime looks for CDI specs (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    bounds = read_bounds(arguments.elastic)
    kubelet_driver.set_up("the DRA driver")

    from vgpu.kubernetes.cluster import connect
    from vgpu.kubernetes.dra.loop import Driver
    from vgpu.kubernetes.dra.node import Node

    cluster = connect(arguments.node_name or own_node_name(), arguments.kubeconfig)
    folders = arguments.kubelet_dir.absolute(), arguments.cdi_dir.absolute()
    node = Node(lambda: open_host(arguments.simulate), cluster, *folders, bounds)
    kubelet_driver.serve(Driver(node, arguments.probe_dir))
    return 0
