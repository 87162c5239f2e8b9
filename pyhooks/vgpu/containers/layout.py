"""Where a container finds its slice."""

# Directly under the root, so that there is no parent folder to rename. csrc/preload has this path too.
LIBRARIES = "/.vgpu"
SLICE = f"{LIBRARIES}/slice"
PRELOAD_LIST = "/etc/ld.so.preload"
PRELOAD_LIBRARY = f"{LIBRARIES}/vgpu-preload.so"


def preload_list(image_list: bytes = b"") -> bytes:
    """The container's /etc/ld.so.preload: our library, and whatever the image had there."""
    library = PRELOAD_LIBRARY.encode()
    return image_list if library in image_list.split() else library + b"\n" + image_list
