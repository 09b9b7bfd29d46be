/* The open files of an attached tensor: reading its rows, and noticing that a file has changed.
 *
 *   F1  Files are opened only if they have the sizes and samples that the map records. Unless the
 *       samples cover the whole tensor, they must have its identities too. A program can
 *       set a time of modification back, but not the inode or the time of status change.
 *   F2  After every read, each file that it touched is compared with how it was at the open. A
 *       write to a file changes its time before its bytes, so no changed byte is returned.
 *
 * Any number of threads may read at once. A change is reported as EMBTIER_CORRUPT. */
#ifndef TIERS_SSD_TENSOR_FILES_H
#define TIERS_SSD_TENSOR_FILES_H

#include "base/io.h"
#include "base/memory.h"
#include "tiers/ssd/format/tensor_map.h"

struct tensor_files;

/* What reading needs, and its counts, to which it adds. */
struct tensor_io {
    struct io *io;
    struct scratch *scratch;
    struct io_caller caller;
    uint64_t requests, bytes;
};

/* Fills in a new map's sizes, identities and hashes from its files. */
embtier_status tensor_files_record(struct tensor_map *map, struct tensor_io *io);

/* Takes two maps with equal samples. Returns a file of the second that may still differ from the
 * first's by F1, or NULL. */
const char *tensor_files_in_doubt(const struct tensor_map *old, const struct tensor_map *map);

/* The files hold the map, and are closed by their last release, which accepts NULL. With
 * may_be_copies, their identities are not compared. */
embtier_status tensor_files_open(struct tensor_map *map, bool may_be_copies, struct tensor_io *io,
                                 struct tensor_files **files_out);
struct tensor_files *tensor_files_hold(struct tensor_files *files);
void tensor_files_release(struct tensor_files *files);

/* Reads rows, all in flight at once, into consecutive rows of the map's format. Neighbours share a
 * request if they come in rising order. */
embtier_status tensor_files_read(const struct tensor_files *files, struct tensor_io *io,
                                 const uint64_t *rows, size_t count, uint8_t *rows_out);

#endif
