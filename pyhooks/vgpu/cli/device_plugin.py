"""Offer this node's GPUs to Kubernetes, as slices. Run it as root on each node; the Helm chart does.

With no --layouts it serves HAMi's scheduler (2.10 or later). With --layouts it offers fixed slices as
resources, which the stock scheduler places.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from vgpu.cli import kubelet_driver, slice_options
from vgpu.cli.frame import UsageError, say
from vgpu.host import open_host
from vgpu.kubernetes.deviceplugin.layouts import Layouts, read_layouts, warnings_of
from vgpu.kubernetes.elastic import read_bounds
from vgpu.kubernetes.pods import own_node_name
from vgpu.request.values import parse_count

EXAMPLES = """
  vgpu device-plugin --kubeconfig /etc/vgpu/kubeconfig
  vgpu device-plugin --layouts layouts.yaml
  vgpu device-plugin --layouts layouts.yaml --dry-run --simulate mi300x:2
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--layouts", metavar="FILE", help="how to divide each GPU, for the stock scheduler")
    modes.add_argument(
        "--slices-per-gpu",
        metavar="N",
        help="under HAMi, the most containers on one GPU (default: as many as it runs at once)",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the slices of --layouts, and exit")
    kubelet_driver.add_arguments(parser)
    parser.add_argument(
        "--kubelet-dir",
        metavar="DIR",
        type=Path,
        default=Path("/var/lib/kubelet/device-plugins"),
        help="the folder of kubelet.sock (default: %(default)s)",
    )
    parser.add_argument(
        "--pod-resources-dir",
        metavar="DIR",
        type=Path,
        help="under HAMi, the folder of the kubelet's other socket (default: pod-resources beside that one)",
    )


def run(arguments: argparse.Namespace) -> int:
    node_name = arguments.node_name or own_node_name()
    layouts = None if arguments.layouts is None else read_layouts(arguments.layouts)
    if not arguments.dry_run:
        _serve(arguments, node_name, layouts)
    elif layouts is not None:
        _show(layouts, node_name, arguments.simulate)
    else:
        raise UsageError("--dry-run needs --layouts", "for HAMi's resources use vgpu plan")
    return 0


def _show(layouts: Layouts, node_name: str, simulate: str | None) -> None:
    host = open_host(simulate)
    policy, all_slots = host.policy(), []
    for gpu in host.require_gpus():
        slots = [] if policy.excludes(gpu) else layouts.divide(node_name, gpu, policy)
        for slot in slots:
            print(f"{slot.resource}: {slice_options.describe_allocation(slot.allocation)}")
        if not slots:
            print(f"GPU {gpu.index} is not offered")
        all_slots += slots
    for warning in warnings_of(all_slots):
        say("vgpu", warning)


def _serve(arguments: argparse.Namespace, node_name: str, layouts: Layouts | None) -> None:
    given = arguments.slices_per_gpu
    slices_per_gpu = None if given is None else parse_count(given, "--slices-per-gpu", 10)
    bounds = read_bounds(arguments.elastic)
    kubelet_driver.set_up("the device plugin")

    from vgpu.kubernetes.cluster import connect
    from vgpu.kubernetes.deviceplugin.hami.mode import HamiMode
    from vgpu.kubernetes.deviceplugin.loop import Plugin
    from vgpu.kubernetes.deviceplugin.node import Node
    from vgpu.kubernetes.deviceplugin.stock import StockMode

    cluster = connect(node_name, arguments.kubeconfig)
    folder = arguments.kubelet_dir.absolute()
    pod_resources = (arguments.pod_resources_dir or folder.parent / "pod-resources") / "kubelet.sock"
    node = Node(lambda: open_host(arguments.simulate), cluster, folder, bounds)
    mode = HamiMode(node, pod_resources, slices_per_gpu) if layouts is None else StockMode(node, layouts)
    kubelet_driver.serve(Plugin(node, mode, arguments.probe_dir))
