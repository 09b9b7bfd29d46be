/* The product's driver and kernels, unchanged, over the simulated GPU. */
#include "tiers/gpu/driver.cu" // NOLINT(bugprone-suspicious-include)
