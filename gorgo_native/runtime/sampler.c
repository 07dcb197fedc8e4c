#include "sampler.h"

#include <math.h>
#include <string.h>

#include "entry.h"

enum { SAMPLER_FATAL = -1, SAMPLER_OK = 0, SAMPLER_DIVERGED = 1 };

int64_t sampler_density(size_t n, const double *position, double *gradient, double *logp, void *density) {
    Density *self = density;
    if (atomic_load_explicit(&self->status, memory_order_relaxed) != ENTRY_OK)
        return SAMPLER_FATAL;
    const void *const inputs[] = {position};
    void *const outputs[] = {logp, gradient};
    const int status = entry_call(self->context, inputs, outputs);
    if (status != ENTRY_OK) {
        int none = ENTRY_OK;
        atomic_compare_exchange_strong(&self->status, &none, status);
        return SAMPLER_FATAL;
    }
    int finite = isfinite(*logp) != 0;
    for (size_t i = 0; i < n; i++)
        finite &= isfinite(gradient[i]) != 0;
    return finite ? SAMPLER_OK : SAMPLER_DIVERGED;
}

int64_t sampler_record(size_t n, size_t length, const double *position, double *draw, void *unused) {
    (void)unused;
    if (length != n)
        return SAMPLER_FATAL;
    memcpy(draw, position, n * sizeof *draw);
    return SAMPLER_OK;
}
