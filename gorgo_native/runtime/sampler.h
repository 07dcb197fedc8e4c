/* An entry point in the form that nutpie's sampler calls. gorgo/bayes/pointer_model.py sets it up. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    void *context;     /* of an entry point from a position to a log density and its gradient */
    atomic_int status; /* of the first call that failed, after which all calls fail */
} Density;

/* These give 0 for success, more for a divergence, and less for an error that ends the run. */
int64_t sampler_density(size_t n, const double *position, double *gradient, double *logp, void *density);
int64_t sampler_record(size_t n, size_t length, const double *position, double *draw, void *unused);
