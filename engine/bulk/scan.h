/* Scans: reading all of a table's rows, each once, beside other calls. These calls take their own
 * locks. See embtier_scan_open for what a scan sees. */
#ifndef ENGINE_BULK_SCAN_H
#define ENGINE_BULK_SCAN_H

#include "engine/access/texts.h"

/* The texts of the keys that a scan returned. The scan owns them until its next call. */
struct scanned_texts {
    struct text *each; /* As texts_read returns them. */
    char *bytes;       /* With offsets, as texts_lay_out writes them. */
    int64_t *offsets;
};

embtier_status scan_open(embtier_table *table, embtier_scan **scan_out);
/* After a failure, the scan stands where it stood, and the call can be repeated. */
embtier_status scan_next(embtier_scan *scan, size_t capacity, int64_t *keys_out, void *rows_out,
                         size_t *count_out, const embtier_call_options *options);
/* Works as scan_next does, and also returns the keys' texts unless texts_out is NULL. */
embtier_status scan_next_texts(embtier_scan *scan, size_t capacity, int64_t *keys_out,
                               void *rows_out, struct scanned_texts *texts_out, size_t *count_out,
                               const embtier_call_options *options);
void scan_close(embtier_scan *scan);

#endif
