"""The compiled kernels: finding them, and describing calls to them."""
