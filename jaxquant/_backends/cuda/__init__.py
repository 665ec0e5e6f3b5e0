"""The backend that calls the kernels in ffi/cuda."""
