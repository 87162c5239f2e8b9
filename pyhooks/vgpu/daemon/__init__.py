"""vgpud: snapshots over HTTP, as metrics, JSON and a page."""
