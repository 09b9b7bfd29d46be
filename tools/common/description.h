/* All of a table but its rows: as a struct, as JSON and as flags spell it. */
#ifndef EMBTIER_COMMON_DESCRIPTION_H
#define EMBTIER_COMMON_DESCRIPTION_H

#include "value.h"

embtier_row_type_info row_type_info(embtier_row_type type);

/* Whether it is one of the types that calls take as they are, and that are not trained. */
bool row_type_is_plain(embtier_row_type type);
/* The type in which calls give and take such rows. */
enum value_type row_type_in_calls(embtier_row_type type);

struct description {
    uint32_t dim, admit_after;
    embtier_row_type row_type;
    embtier_optimizer optimizer;
    embtier_initializer initializer;
    bool has_initializer, has_seed;
    uint64_t seed, max_batch, step;
};

struct description description_default(void);
struct description description_of(const embtier_table_info *info);
/* The options point into the description. */
embtier_table_options description_options(const struct description *description);

/* Leave only what serving needs. */
void description_drop_state(struct description *description);
/* Gives false, after saying why, if values of the table's type cannot become the new one. */
bool description_set_row_type(struct description *description, embtier_row_type type);

json_t *description_json(const struct description *description);
/* That of a table, with its name and how many keys it has. */
json_t *table_info_json(const embtier_table_info *table);
/* path is for the message. */
bool description_read(const json_t *json, const char *path, struct description *description);

/* Each takes a flag such as "adam,lr=0.01", or exits with a usage error. Options that it does not
 * name stay, unless the kind changes to one with other slots. */
void description_set_optimizer(struct description *description, const char *text);
void description_set_initializer(struct description *description, const char *text);

/* An optimizer's slots in their order, by the names that Keras gives them. */
enum { MAX_SLOTS = 6 };
struct slots {
    size_t count, width, floats;
    const char *names[MAX_SLOTS + 1];
    float first_value; /* That of a fresh first slot. The others start at 0. */
};
struct slots description_slots(const struct description *description);
embtier_slot_info optimizer_slot_info(const embtier_optimizer *optimizer);

/* Whether slots of one name mean the same to both. */
bool optimizers_share_slots(embtier_optimizer_kind a, embtier_optimizer_kind b);

#endif
