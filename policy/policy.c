/* The table of policies. The rank functions are in headers, because the GPU compiles them too. */
#include "policy/policy.h"

#include "policy/policies.def"

const struct policy policies[] = {
#define POLICY(value, id, ...) [value] = {.name = #id, .rank = id##_rank, __VA_ARGS__},
#include "policy/policies.def"
};
