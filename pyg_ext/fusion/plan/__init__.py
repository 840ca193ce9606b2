"""From an expression to the kernels that compute it, and their launches."""
