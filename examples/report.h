/* What the demo shows: its progress, its progressive AUC, and the work of each tier. */
#ifndef EXAMPLES_REPORT_H
#define EXAMPLES_REPORT_H

#include <embtier.h>

enum { SCORE_BINS = 4096 };

struct report {
    double start_s, drawn_s;
    uint64_t impressions;
    /* A histogram of scores per label, so that a log of any length fits. */
    uint64_t scores[2][SCORE_BINS];
};

double seconds_now(void);

/* Records a prediction that was made before the model learned from its label. */
void report_prediction(struct report *report, float probability, bool clicked);

/* Redraws the progress bar, if there is a terminal. A total of 0 means unknown. */
void report_progress(struct report *report, uint64_t done, uint64_t total);

void report_training(const struct report *report);

embtier_status report_tiers(embtier_store *store, embtier_table *table);

#endif
