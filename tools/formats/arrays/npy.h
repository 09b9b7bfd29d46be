/* Takes the header of a NumPy .npy array from a source. */
#ifndef EMBTIER_FORMATS_NPY_H
#define EMBTIER_FORMATS_NPY_H

#include "tensors/npy.h"
#include "tools/formats/source.h"

bool npy_recognise(struct source *source);
bool npy_take_header(struct source *source, struct npy_header *header_out);

#endif
