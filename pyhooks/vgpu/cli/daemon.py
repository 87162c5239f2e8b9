"""Serve the use of this machine's GPUs over HTTP: Prometheus metrics, JSON and a status page.

It changes nothing, and shows what its user may read. Paths: / /metrics /api/v1/snapshot /healthz
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import signal
import socket
import sys
from collections.abc import Sequence

from vgpu.cli.frame import Parser, add_simulate_argument, guarded, print_version, say
from vgpu.daemon.http import Routes
from vgpu.daemon.sampler import Sampler
from vgpu.daemon.server import Server, listen, url_of
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.usage import untrusted
from vgpu.usage.observer import Observer
from vgpu.views.metrics import Settings

_PROGRAM = "vgpud"
_NO_GPU = "found no AMD GPU yet (vgpu doctor says why; --simulate mi300x shows a simulated one)"
_EXAMPLES = """
  vgpud
  vgpud --listen :9394
  vgpud --simulate mi300x:2
"""


def _parser() -> Parser:
    parser = Parser(_PROGRAM, __doc__, _EXAMPLES)
    parser.add_argument(
        "--listen",
        metavar="HOST:PORT",
        default="127.0.0.1:9394",
        help="where to listen; :PORT is every address (default: %(default)s)",
    )
    parser.add_argument(
        "--node-name",
        metavar="NAME",
        default=os.environ.get("NODE_NAME") or socket.gethostname(),
        help="the node label of HAMi's series (default: $NODE_NAME, else the host name)",
    )
    parser.add_argument(
        "--hami-scheduler",
        action="store_true",
        help="leave out the hami_gpu_* series, because HAMi's scheduler exports them",
    )
    add_simulate_argument(parser)
    parser.add_argument("--version", action="store_true", help="print the version")
    return parser


async def _serve_until_stopped(routes: Routes, listener: socket.socket) -> None:
    serving = asyncio.create_task(Server(routes.respond).serve(listener))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    say(_PROGRAM, f"listening on {url_of(listener)}")
    await asyncio.wait([serving])
    if not serving.cancelled():
        serving.result()


def _run(argv: Sequence[str] | None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.version:
        return print_version(_PROGRAM)
    host = open_host(arguments.simulate)
    with listen(arguments.listen) as listener:
        with contextlib.suppress(VgpuError):  # the sampler reports it, and tries again
            if not host.gpus():
                say(_PROGRAM, _NO_GPU)
        sampler = Sampler(Observer(host), lambda text: say(_PROGRAM, text))
        routes = Routes(sampler, Settings(untrusted.text(arguments.node_name), arguments.hami_scheduler))
        sampler.start()
        gc.freeze()  # or each full collection would walk every module, in the middle of a scrape
        asyncio.run(_serve_until_stopped(routes, listener))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(_PROGRAM, lambda: _run(argv), failure_status=1, usage_status=2)


if __name__ == "__main__":
    sys.exit(main())
