"""simple-knn, which sizes the first Gaussians of a splatting scene. Its function is in `_C`."""
