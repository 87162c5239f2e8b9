"""`vgpu agent`: lends idle CUs and memory, and gets them back. See docs/elastic.md."""
