/* Appends to a sentence. */
#include "sentence.h"

#include <stdarg.h>
#include <string.h>

void sentence_append(struct sentence *sentence, const char *format, ...)
{
    size_t length = strlen(sentence->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sentence->text + length, sizeof sentence->text - length, format, arguments);
    va_end(arguments);
}
