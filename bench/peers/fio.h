/* The limit for reads from the disk: fio, run as a child process. Failures are reported. */
#ifndef EMBTIER_BENCH_PEERS_FIO_H
#define EMBTIER_BENCH_PEERS_FIO_H

#include <stdbool.h>
#include <stdint.h>

struct fio_setting {
    unsigned block_bytes;
    unsigned batch; /* Requests submitted at a time. */
};

bool fio_installed(void);

/* Write the file in dir that fio_read reads. */
bool fio_prepare(const char *dir, uint64_t file_bytes);

/* Read at random places, directly, with 256 requests in flight for each job. */
bool fio_read(const char *dir, struct fio_setting setting, unsigned jobs, double seconds,
              double *reads_per_s_out);

#endif
