/* Reads an id as a 64-bit number. */
#ifndef EMBTIER_WORKLOAD_TRACE_NUMBER_H
#define EMBTIER_WORKLOAD_TRACE_NUMBER_H

#include "tools/formats/text/text.h"

/* Parses an integer from -2^63 to 2^64 - 1. It may be written as a float that has lost no digits:
 * 7.0 as pandas writes it beside missing values, 1e+05 as R does, or as numpy.savetxt does. */
bool number_parse_decimal(struct text text, uint64_t *value_out);

/* Parses hex digits, with or without 0x. */
bool number_parse_hex(struct text text, uint64_t *value_out);

/* Parses a decimal number, or hex with 0x. */
bool number_parse(struct text text, uint64_t *value_out);

/* Returns whether the text is bare hex digits, too many to be a word such as "face". */
bool number_is_hash(struct text text);

/* Returns whether text that number_parse refuses is a large float, such as the 1.23457E+18 that a
 * spreadsheet makes of a long id. */
bool number_is_rounded(struct text text);

bool text_has_digit(struct text text);

/* Returns whether the text is a number such as 0.25. */
bool number_is_fraction(struct text text);

#endif
