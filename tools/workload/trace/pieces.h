/* Tells how a cell without brackets falls into pieces, and what those look like. */
#ifndef EMBTIER_WORKLOAD_TRACE_PIECES_H
#define EMBTIER_WORKLOAD_TRACE_PIECES_H

#include "tools/formats/text/text.h"

/* Each kind includes those before it. A code is one word with a digit, such as N123 or sku-7. */
enum piece_kind { PIECE_NUMBER, PIECE_CODE, PIECE_WORDS };

struct pieces {
    char separator; /* 0 if the cell has none of the usual ones. A space stands for any blank. */
    size_t count;
    enum piece_kind kind;
    bool looks_like_list;
    bool is_grouped; /* It may be one number, as in 1,234,567. */
    bool is_nested;  /* Each piece is several numbers, as in 7:0.5. */
};

struct pieces pieces_of(struct text cell);
enum piece_kind pieces_kind(struct text piece);

/* Removes the next piece that is not empty from rest. Returns false if there is none. */
bool pieces_next(struct text *rest, char separator, struct text *piece_out);

/* Returns how many of the cell's pieces have a digit. */
size_t pieces_with_digits(struct text cell, char separator);

/* Counts the codes that an unusual character joins, as in N1#N20#N3. The count is 0 if a piece has
 * no digit. */
struct pieces pieces_of_codes(struct text cell);

/* Returns how many runs of digits one other character joins, as in 1-20-3, or else 0. */
size_t pieces_count_runs(struct text cell, char *separator_out);

#endif
