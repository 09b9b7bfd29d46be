/* The GPU benchmark, unchanged, over the simulated GPU. */
#include "bench/gpu_targets.cu" // NOLINT(bugprone-suspicious-include)
