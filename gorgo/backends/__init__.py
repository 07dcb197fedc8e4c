"""What runs a tape. A backend is a `Runner`, and has kernels registered by op."""
