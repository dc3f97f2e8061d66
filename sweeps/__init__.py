"""Running many models: grids, worker processes, a sweep's stored state, and the LR search."""
