/* A table's description: its options and step, without its rows. This file owns the description's
 * JSON form, which exports embed, and its syntax in flags. */
#ifndef EMBTIER_COMMON_DESCRIPTION_H
#define EMBTIER_COMMON_DESCRIPTION_H

#include "cli.h"
#include "tensors/value.h"

embtier_row_type_info row_type_info(embtier_row_type type);

/* Returns whether the engine's calls pass this type as it is, rather than as float32. */
bool row_type_is_plain(embtier_row_type type);
/* Returns the type in which the engine's calls pass rows of this type. */
enum value_type row_type_in_calls(embtier_row_type type);

struct description {
    uint32_t dim, admit_after;
    embtier_row_type row_type;
    embtier_key_type key_type;
    embtier_optimizer optimizer;
    embtier_initializer initializer;
    bool has_initializer, has_seed;
    uint64_t seed, max_batch, max_rows, expire_after, step;
};

struct description description_default(void);
struct description description_of(const embtier_table_info *info);
/* Returns table options that point into the description. */
embtier_table_options description_options(const struct description *description);

/* Resets the optimizer, step, admission threshold, max_batch and bounds, which only training needs.
 */
void description_drop_state(struct description *description);
/* Changes the row type. Returns false after printing the reason, if the values cannot be
 * converted. */
bool description_set_row_type(struct description *description, embtier_row_type type);

json_t *description_json(const struct description *description);
/* Returns a table's description as JSON, together with its name and its numbers of keys. */
json_t *table_info_json(const embtier_table_info *table);
/* Parses the output of description_json, or returns false. */
bool description_parse(const json_t *json, struct description *description);
/* Parses as description_parse does, and prints an error that names the file if it fails. */
bool description_read(const json_t *json, const char *path, struct description *description);

/* Each function parses a flag such as "adam,lr=0.01", or exits with a usage error. Parameters that
 * the flag omits keep their values, unless the kind changes to an incompatible one. */
void description_set_optimizer(struct description *description, const char *text);
void description_set_initializer(struct description *description, const char *text);
/* Returns false if there is no such parameter, or the value is neither a number nor a boolean. */
bool description_set_optimizer_parameter(struct description *description, const char *name,
                                         const json_t *value);

/* An optimizer's slots (its per-row state) in stored order, under their Keras names. */
enum { MAX_SLOTS = 6 };
struct slots {
    size_t count, width, floats;
    const char *names[MAX_SLOTS + 1];
    float first_value; /* The first slot's initial value. The other slots start at 0. */
};
struct slots description_slots(const struct description *description);
embtier_slot_info optimizer_slot_info(const embtier_optimizer *optimizer);

/* Returns whether slots of the same name mean the same to both optimizers. */
bool optimizers_share_slots(embtier_optimizer_kind a, embtier_optimizer_kind b);

#endif
