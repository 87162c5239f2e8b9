"""Where a container finds its slice."""

# A mount point directly under the root cannot be moved aside. csrc/preload has this path too.
LIBRARIES = "/.vgpu"
SLICE = f"{LIBRARIES}/slice"
PRELOAD_LIST = "/etc/ld.so.preload"
PRELOAD_LIBRARY = f"{LIBRARIES}/vgpu-preload.so"


def preload_list(images_own: bytes = b"") -> bytes:
    """The container's /etc/ld.so.preload: our library, and whatever the image had there."""
    ours = PRELOAD_LIBRARY.encode()
    return images_own if ours in images_own.split() else ours + b"\n" + images_own
