"""Trees in safetensors files. The layout is described in docs/files.md, and is kept for good."""
