/* Reads a field as a 64-bit number. */
#ifndef EMBTIER_WORKLOAD_TRACE_NUMBER_H
#define EMBTIER_WORKLOAD_TRACE_NUMBER_H

#include <stdbool.h>
#include <stdint.h>

/* Parses an integer from -2^63 to 2^64 - 1. It may end in ".0", as pandas writes a column with
 * missing values. */
bool number_parse_decimal(const char *text, uint64_t *value_out);

/* Parses hex digits, with or without 0x. */
bool number_parse_hex(const char *text, uint64_t *value_out);

/* Parses a decimal number, or hex with 0x. */
bool number_parse(const char *text, uint64_t *value_out);

/* Returns whether the text is bare hex digits, too many to be a word such as "face". */
bool number_is_hash(const char *text);

/* Returns whether the text is a number such as 1.23457E+18, as a spreadsheet rounds a long id. */
bool number_is_rounded(const char *text);

#endif
