/* The optimizers, written from docs/reference/optimizers.md, with that page's variable names. */
#include "arithmetic.h"

#include <float.h>
#include <math.h>

struct step {
    const embtier_optimizer *o;
    size_t dim;
    double lr;
    uint64_t t;
    float *g, *w, *slots;
};

static bool is_adam(const embtier_optimizer *o)
{
    return o->kind == EMBTIER_ADAM || o->kind == EMBTIER_ADAMW;
}

uint32_t slot_floats_of(const struct model_spec *spec)
{
    const embtier_optimizer *o = &spec->optimizer;
    if (o->kind == EMBTIER_ROWWISE_ADAGRAD) return 1;
    uint32_t always = o->kind == EMBTIER_SGD ? 0 : is_adam(o) || o->kind == EMBTIER_FTRL ? 2 : 1;
    return spec->dim * (always + (o->momentum != 0) + o->amsgrad + o->centered);
}

void fresh_slots(const struct model_spec *spec, float *slots_out)
{
    size_t count = slot_floats_of(spec);
    for (size_t j = 0; j < count; j++)
        slots_out[j] = j < spec->dim ? (float)spec->optimizer.initial_accumulator : 0;
}

bool keep_same_slots(const embtier_optimizer *a, const embtier_optimizer *b)
{
    return (a->kind == b->kind || (is_adam(a) && is_adam(b))) && a->amsgrad == b->amsgrad &&
           a->centered == b->centered && (a->momentum != 0) == (b->momentum != 0);
}

static float quotient(float a, float b)
{
    return b == 0 ? 0 : a / b;
}

static float capped(double factor)
{
    return factor > FLT_MAX ? FLT_MAX : factor < -FLT_MAX ? -FLT_MAX : (float)factor;
}

static double power(double base, uint64_t exponent)
{
    double result = 1;
    for (; exponent; exponent /= 2, base *= base)
        if (exponent % 2) result *= base;
    return result;
}

static void decay(const struct step *step, float *out)
{
    float weight_decay = (float)step->o->weight_decay;
    for (size_t j = 0; j < step->dim; j++)
        out[j] = weight_decay == 0 ? step->g[j] : step->g[j] + weight_decay * step->w[j];
}

static void sgd(struct step s)
{
    float momentum = (float)s.o->momentum;
    float *b = s.slots;
    decay(&s, s.g);
    for (size_t j = 0; j < s.dim; j++) {
        float g = s.g[j];
        if (momentum != 0) {
            b[j] = momentum * b[j] + g;
            g = s.o->nesterov ? g + momentum * b[j] : b[j];
        }
        s.w[j] -= (float)s.lr * g;
    }
}

static void adagrad(struct step s)
{
    float rate = (float)(s.lr / (1 + (double)(s.t - 1) * s.o->lr_decay));
    decay(&s, s.g);
    for (size_t j = 0; j < s.dim; j++) {
        s.slots[j] += s.g[j] * s.g[j];
        s.w[j] -= quotient(rate * s.g[j], sqrtf(s.slots[j]) + (float)s.o->eps);
    }
}

static void rowwise_adagrad(struct step s)
{
    float decayed[EMBTIER_MAX_DIM];
    decay(&s, decayed);
    s.slots[0] += (float)(dot(decayed, decayed, s.dim) / (double)s.dim);
    float rate = capped(quotient((float)s.lr, sqrtf(s.slots[0]) + (float)s.o->eps));
    for (size_t j = 0; j < s.dim; j++)
        s.w[j] = (1 - rate * (float)s.o->weight_decay) * s.w[j] - rate * s.g[j];
}

static void adam(struct step s)
{
    const embtier_optimizer *o = s.o;
    float *m = s.slots, *v = m + s.dim, *u = o->amsgrad ? v + s.dim : v;
    float rate = capped(s.lr / (1 - power(o->beta1, s.t)));
    float correction = (float)sqrt(1 - power(o->beta2, s.t));
    if (o->kind == EMBTIER_ADAM) decay(&s, s.g);
    for (size_t j = 0; j < s.dim; j++) {
        float g = s.g[j];
        if (o->kind == EMBTIER_ADAMW) s.w[j] *= capped(1 - s.lr * o->weight_decay);
        m[j] += (float)(1 - o->beta1) * (g - m[j]);
        v[j] = (float)o->beta2 * v[j] + (float)(1 - o->beta2) * g * g;
        if (!(u[j] > v[j])) u[j] = v[j];
        s.w[j] -= quotient(rate * m[j], sqrtf(u[j]) / correction + (float)o->eps);
    }
}

static void rmsprop(struct step s)
{
    const embtier_optimizer *o = s.o;
    float *v = s.slots, *m = v + s.dim, *b = o->centered ? m + s.dim : m;
    float rest = (float)(1 - o->alpha);
    decay(&s, s.g);
    for (size_t j = 0; j < s.dim; j++) {
        float g = s.g[j];
        float variance = v[j] = (float)o->alpha * v[j] + rest * g * g;
        if (o->centered) {
            m[j] += rest * (g - m[j]);
            variance -= m[j] * m[j];
            variance = variance > 0 ? variance : 0;
        }
        float d = sqrtf(variance) + (float)o->eps;
        if (o->momentum != 0) b[j] = (float)o->momentum * b[j] + quotient(g, d);
        s.w[j] -= o->momentum != 0 ? (float)s.lr * b[j] : quotient((float)s.lr * g, d);
    }
}

static void ftrl(struct step s)
{
    const embtier_optimizer *o = s.o;
    float *squares = s.slots, *linear = squares + s.dim;
    float lr = (float)s.lr, l1 = (float)o->l1;
    for (size_t j = 0; j < s.dim; j++) {
        float g = s.g[j], w = s.w[j], n = squares[j] + g * g;
        float root = o->lr_power == 0 ? 1 : sqrtf(n);
        float old_root = o->lr_power == 0 ? 1 : sqrtf(squares[j]);
        float z = linear[j] + (g + (float)(2 * o->l2_shrinkage) * w - (root - old_root) / lr * w);
        float q = root / lr + (float)(2 * o->l2 + o->beta / s.lr);
        w = ((z < -l1 ? -l1 : z > l1 ? l1 : z) - z) / q;
        /* The step overflows, even if the column is skipped below. */
        if (!isfinite(n)) squares[j] = n;
        if (!isfinite(q) || !isfinite(w)) continue;
        s.w[j] = w;
        squares[j] = n;
        linear[j] = z;
    }
}

void optimize(const struct model_spec *spec, double lr, uint64_t t, float *gradient, float *values)
{
    static void (*const steps[])(struct step) = {[EMBTIER_SGD] = sgd,
                                                 [EMBTIER_ADAGRAD] = adagrad,
                                                 [EMBTIER_ROWWISE_ADAGRAD] = rowwise_adagrad,
                                                 [EMBTIER_ADAM] = adam,
                                                 [EMBTIER_ADAMW] = adam,
                                                 [EMBTIER_RMSPROP] = rmsprop,
                                                 [EMBTIER_FTRL] = ftrl};
    steps[spec->optimizer.kind](
        (struct step){&spec->optimizer, spec->dim, lr, t, gradient, values, values + spec->dim});
}
