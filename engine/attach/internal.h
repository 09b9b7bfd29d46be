/* The steps of find_table. */
#ifndef ENGINE_ATTACH_INTERNAL_H
#define ENGINE_ATTACH_INTERNAL_H

#include "attach.h"
#include "base/error.h"

/* Sets the table's name and parts. wanted is the option tensor. */
embtier_status choose_parts(struct found_table *table, const char *wanted);

/* Sets the attachment's scaling, and the scales of its extents. */
embtier_status find_scales(struct found_table *table, const embtier_attach_options *options);

/* Returns whether the tensor has the name of another tensor's scales. */
bool is_scales_of_another(const struct checkpoint *checkpoint, const struct tensor *tensor);

/* Returns the length of a name without its ".weight". */
int stem_bytes(const char *name);

#endif
