/* A table's options and size, as JSON. */
#ifndef EMBTIER_CLI_DESCRIBE_H
#define EMBTIER_CLI_DESCRIBE_H

#include "description.h"

/* NULL if memory is short. */
json_t *describe_table(const embtier_table_info *table);

#endif
