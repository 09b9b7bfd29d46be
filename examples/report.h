/* What the demo shows: its progress, its progressive AUC, and the work of each tier. */
#ifndef EXAMPLES_REPORT_H
#define EXAMPLES_REPORT_H

#include <embtier.h>

enum { SCORE_BINS = 4096 };

struct report {
    double start_s, drawn_s;
    uint64_t impressions;
    uint64_t scores[2][SCORE_BINS]; /* By label. A histogram, so that any length of log fits. */
};

double seconds_now(void);

/* Count a prediction that was made before the model learned from its label. */
void report_prediction(struct report *report, float probability, bool clicked);

/* Redraw the bar, if there is a terminal. A total of 0 is unknown. */
void report_progress(struct report *report, uint64_t done, uint64_t total);

void report_training(const struct report *report);

embtier_status report_tiers(embtier_store *store, embtier_table *table);

#endif
