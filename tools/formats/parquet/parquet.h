/* The export functions of the Parquet format, as struct format describes them. */
#ifndef EMBTIER_FORMATS_PARQUET_H
#define EMBTIER_FORMATS_PARQUET_H

#include "tools/formats/output.h"

bool parquet_begin(struct output *output);
bool parquet_write_rows(struct output *output, size_t row_count);
bool parquet_end(struct output *output);

#endif
