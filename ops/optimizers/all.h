/* The list of optimizers. To add one, write a file like adagrad.h and include it here.
 *
 * Each file defines, with its name as a prefix:
 *   _kind               its options and slots
 *   _factors, _prepare  the numbers that one step shares among its rows
 *   _reach              a bound on the sizes that this step computes from moderate values (O2)
 *   _update             that step on the columns at hand
 * and ends with OPTIMIZER(kind, name, first_pass), outside its include guard. So the first
 * inclusion of this list gives the definitions, and a later one, with OPTIMIZER defined, gives a
 * switch its cases. first_pass sees each row before its update, and may change the factors. */
#ifndef OPTIMIZER
#define OPTIMIZER(kind, name, first_pass)
#endif

#include "ops/optimizers/adagrad.h"
#include "ops/optimizers/adam.h"
#include "ops/optimizers/adamw.h"
#include "ops/optimizers/ftrl.h"
#include "ops/optimizers/rmsprop.h"
#include "ops/optimizers/rowwise_adagrad.h"
#include "ops/optimizers/sgd.h"

#undef OPTIMIZER
