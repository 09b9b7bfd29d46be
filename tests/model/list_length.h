/* The length of one of the library's lists. A test that loops up to it also covers a new entry. */
#ifndef TESTS_MODEL_LIST_LENGTH_H
#define TESTS_MODEL_LIST_LENGTH_H

#include <embtier.h>

static inline unsigned list_length(embtier_list list)
{
    unsigned length = 1; /* No list is empty, so a caller may divide by the length. */
    while (embtier_names(list)[length]) length++;
    return length;
}

#endif
