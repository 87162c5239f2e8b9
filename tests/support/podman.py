"""Settings for the real podman, on a throwaway machine that has no network and no systemd."""

from support import need_prefix

# An engine gives a container pipes, but the client wants a socket. `--preserve-fds=1` passes one on as fd 3.
STDIN_AS_FD_3 = ("sh", "-c", 'exec "$@" 3<&0 </dev/null', "sh")

_CONFIGURATION = """
[containers]
cgroups = "{cgroups}"
netns = "none"
default_ulimits = []
log_driver = "k8s-file"
[engine]
helper_binaries_dir = ["{prefix}/lib/podman"]
conmon_path = ["{prefix}/bin/conmon"]
runtime = "{runtime}"
cgroup_manager = "cgroupfs"
events_logger = "file"
stop_timeout = 0
[engine.runtimes]
runc = ["{prefix}/bin/runc"]
crun = ["{prefix}/bin/crun"]
"""


def configure(etc, **settings):
    """`etc` leads to the machine's /etc. Returns the variables that podman needs there."""
    (folder := etc / "containers").mkdir(exist_ok=True)
    (folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    (folder / "containers.conf").write_text(_CONFIGURATION.format(prefix=need_prefix("podman"), **settings))
    return {"CONTAINERS_CONF": "/etc/containers/containers.conf", "PODMAN_IGNORE_CGROUPSV1_WARNING": "1"}
