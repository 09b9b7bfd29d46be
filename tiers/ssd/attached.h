/* The base of an attached table: someone else's tensor, read where it lies.
 *
 * The tensor's rows are the records of "attached" segments. Those are dense segments with no file
 * of their own, so a key finds its address, and a write hides a row, as in any packed table.
 *
 *   B3  An attached table's dense segments are all attached, and together cover its tensor. They
 *       stay even with no live record, and are never compacted, packed or copied.
 *
 * The files are opened by the first read that needs them, and again after a read finds one changed.
 */
#ifndef TIERS_SSD_ATTACHED_H
#define TIERS_SSD_ATTACHED_H

#include "tiers/ssd/format/tensor_map.h"
#include "tiers/ssd/ssd.h"

/* Gives a table with no records all rows of a tensor, and offers it the map. */
embtier_status ssd_attach(struct ssd_table *table, struct tensor_map *map,
                          struct scratch_pool *pool);
/* For a table that no other thread can see yet. Discards the attached record of a key, if any. */
void ssd_hide_attached(struct ssd_table *table, int64_t key);
/* Returns how many of the table's live records are attached. It needs no lock. */
uint64_t ssd_attached_records(const struct ssd_table *table);

/* Returns the table's map, which the caller must release, or NULL if it is not attached. */
struct tensor_map *ssd_hold_tensor(struct ssd_table *table);
/* Gives the table a map of its tensor. Reads that are under way finish in the previous files. */
void ssd_set_tensor(struct ssd_table *table, struct tensor_map *map);
/* Offers the table a stored map, which may be NULL. A table that has a map keeps it, unless the
 * offered one's files are as recorded. So an old version does not undo a move. */
void ssd_offer_tensor(struct ssd_table *table, struct tensor_map *map, struct scratch_pool *pool);

/* Opens the files, unless they are open or the table is not attached. */
embtier_status ssd_open_tensor(struct ssd_table *table, struct scratch_pool *pool);
/* Returns why the files are not open, if the last attempt to use them failed. It does no I/O. */
embtier_status ssd_check_tensor(struct ssd_table *table);

#endif
