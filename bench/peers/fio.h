/* Measures the disk's upper bound for reads by running fio. A function that fails prints the
 * reason. */
#ifndef EMBTIER_BENCH_PEERS_FIO_H
#define EMBTIER_BENCH_PEERS_FIO_H

#include <stdbool.h>
#include <stdint.h>

struct fio_setting {
    unsigned block_bytes;
    unsigned batch; /* Requests submitted at a time. */
};

bool fio_installed(void);

/* Writes the file in dir that fio_read reads. */
bool fio_prepare(const char *dir, uint64_t file_bytes);

/* Reads random blocks with O_DIRECT, keeping 256 requests in flight per job. */
bool fio_read(const char *dir, struct fio_setting setting, unsigned jobs, double seconds,
              double *reads_per_s_out);

#endif
